# quack's kernels as a peer: `make build-upstream MANIFEST=benchmarks/quack.yaml`, then `cubinery bench --quack DIR`.
package: {name: quack-peer, version: 0.1.0}
arch: [sm_90a]
defaults: {provider: quack, op: gemm, dtype: bf16}

x-large: &large
  - {tile: 128x256, cluster: 2x1}
  - {tile: 256x128, cluster: 1x2}
  - {tile: 128x192, cluster: 2x1, pingpong: true}

kernels:
  large:
    layout: [kkn, knn, mnn]
    configs: *large
  forward:
    configs:
      - {tile: [128x256, 256x192], cluster: 1x2}
      - {tile: [128x208, 128x128], cluster: 2x1, pingpong: true}
      - {tile: 128x224, cluster: 2x1}
      - {tile: [128x128, 128x64], cluster: [1x1, 2x1]}
      - {tile: [64x128, 64x64], pingpong: true}
      - {tile: [16x64, 16x128], swap_ab: true, split_k: [1, 2]}
      - {tile: [64x128, 128x128], split_k: [2, 4]}
  swiglu:
    op: gemm_gated
    gate_layout: concat
    configs: *large
  swiglu_decode: {extends: swiglu, configs: [{tile: [64x128, 64x64], pingpong: true}]}
  gelu: {op: gemm_act, activation: gelu_tanh_approx, epilogue: rowvec_bias, configs: *large}
  residual_norm: {op: gemm_sq_reduce, epilogue: c+rowvec_scale, configs: *large}
  moe:
    configs:
      - {ragged: m, tile: 128x256, cluster: [1x1, 1x2]}
      - {ragged: m, tile: [128x128, 128x192], cluster: 1x2, pingpong: true}
      - {ragged: [m, m+gather], tile: 64x128, pingpong: true}
      - {ragged: m+gather, tile: 128x256, cluster: [1x1, 2x1]}
      - {ragged: k, layout: mnn, tile: 128x256, cluster: 2x1}
      - {ragged: k, layout: mnn, tile: 128x192, cluster: 2x1, pingpong: true}
