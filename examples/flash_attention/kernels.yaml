# The forward pass of FlashAttention-4 on Hopper, as it is installed. Build with requirements.txt; deploy without it.
# cubinery build kernels.yaml && cubinery verify artifacts --checks checks.py
package: {name: example-flash-attention, version: 0.1.0}
kernels:
  attention:
    entry: "flash_forward:build"
    params: {head_dim: 128, group: [1, 4], causal: [false, true]}
