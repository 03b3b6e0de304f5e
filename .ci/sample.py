"""Prints a sample of kernels.yaml as a manifest: every eighth variant."""

from cubinery_aot import manifest
from cubinery_aot.printing import as_entry

default = manifest.read("kernels.yaml")
print(f"package: {{name: {default.package}, version: {default.version}}}\ncuda: {default.cuda}\nkernels:")
for number, variant in enumerate(list(default.variants)[::8]):
    print(f"  k{number}: {as_entry(variant)}")
