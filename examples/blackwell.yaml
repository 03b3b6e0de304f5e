# The operations of quack's and cuDNN's kernels, for Blackwell: `make build-upstream`. None has run on hardware.
package: {name: cubinery-blackwell, version: 0.1.0}
arch: [sm_100a, sm_100f, sm_103a, sm_110a]
cuda: 13
defaults: {dtype: bf16, tile: 128x128}

kernels:
  # Two blocks share the MMA of a 256-row tile.
  linear: {op: gemm, tile: [256x256, 128x128], epilogue: c+rowvec_bias}
  weight_grad: {op: gemm, layout: mnn, out_dtype: fp32, epilogue: add_to_output, tile: 256x128, scheduler: dynamic}
  rounded: {op: gemm, epilogue: stochastic}
  fp8: {op: gemm, dtype: e4m3, epilogue: rowvec_scale+colvec_scale, tile: 256x256}
  gelu: {op: gemm_act, activation: gelu_tanh_approx, epilogue: rowvec_bias+preact}
  swiglu: {op: gemm_gated, gate_layout: [interleaved, concat], tile: 256x256}
  residual_norm: {op: gemm_sq_reduce, epilogue: c+rowvec_scale}
  moe_up: {op: gemm_gated, ragged: m+gather, scheduler: dynamic}
  moe_down: {op: gemm, ragged: m, tile: 256x128}
  moe_weight_grad: {op: gemm, layout: mnn, ragged: [k, k+gather]}
  block_scaled:
    op: gemm_amax
    configs:
      - {dtype: e4m3, tile: 128x256, cluster: 2x1}
      - {dtype: e2m1, sf_dtype: e4m3, out_dtype: [bf16, e2m1]}
