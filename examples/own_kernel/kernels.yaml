# cubinery build kernels.yaml && cubinery verify artifacts --checks checks.py
package: {name: example-own-kernel, version: 0.1.0}
kernels:
  scale_add:
    entry: "scale_add:build"
    writes: [out]
    params: {dtype: [bf16, fp32], adds: [false, true], clamps: [false, true]}
