# quack's RMSNorm, as it is installed. Build with requirements.txt; deploy without it.
# cubinery build kernels.yaml && cubinery verify artifacts --checks checks.py
package: {name: example-rmsnorm, version: 0.1.0}
kernels:
  rmsnorm:
    entry: "quack_rmsnorm:build"
    params: {width: [4096, 8192], residual: [false, true]}
