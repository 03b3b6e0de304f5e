"""Prints a sample of kernels.yaml as a manifest: every eighth tiling of each kind of call."""

from collections import defaultdict

from cubinery_aot import manifest
from cubinery_aot.printing import as_entry

default, kinds = manifest.read("kernels.yaml"), defaultdict(list)
for variant in default.variants:
    kinds[variant.function if variant.op == "user" else variant.untiled()].append(variant)
print(f"package: {{name: {default.package}, version: {default.version}}}\ncuda: {default.cuda}\nkernels:")
for number, variant in enumerate(it for tilings in kinds.values() for it in tilings[::8]):
    print(f"  k{number}: {as_entry(variant)}")
