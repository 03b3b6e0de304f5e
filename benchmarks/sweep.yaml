# The tilings that sweep.py races, and among which cover.py chooses the sets of `tile: auto`.
defaults: {dtype: bf16, cluster: 1x1, pingpong: false, swap_ab: false}

x-forward: &forward
  - {tile: [16x16x256, 16x32x256, 32x16x256, 32x32, 32x32x256, 64x32x128, 64x48x128, 64x64x32, 64x64, 64x64x128,
      64x80x128, 64x96x128, 64x128x16, 64x128x32, 64x128, 64x160, 64x192, 64x256, 128x48x128, 128x64, 128x80, 128x96,
      128x112, 128x128x32, 128x128, 128x144]}
  - {cluster: 1x2, tile: [128x128, 192x160, 256x96, 256x128, 256x144, 256x160]}
  - {cluster: 1x2, pingpong: true, tile: [192x128]}
  - {cluster: 1x4, tile: [64x32x128]}
  - {cluster: 2x1, tile: [64x96x128, 128x64, 128x80, 128x96, 128x112, 128x160, 128x192, 128x208, 128x224, 128x256,
      192x192]}
  - {cluster: 2x1, pingpong: true, tile: [128x128, 128x192]}
  - {cluster: 2x1, split_k: 2, tile: [128x128]}
  - {cluster: 2x2, tile: [64x64x128]}
  - {pingpong: true, tile: [64x128x32, 64x128, 64x192x32, 128x64, 128x128x16, 128x128x32, 128x128, 128x192x16]}
  - {scheduler: stream_k, tile: [128x64]}
  - {split_k: 2, tile: [64x32x128, 128x96, 128x128, 192x96]}
  - {split_k: 2, scheduler: stream_k, tile: [64x128, 128x128]}
  - {split_k: 3, tile: [128x64]}
  - {split_k: 4, tile: [64x16x128, 64x32x128, 64x64x128, 128x64, 128x128]}
  - {split_k: 8, tile: [16x16x128, 32x32x128]}
  - {swap_ab: true, tile: [8x64x128, 8x64x256, 8x128x128, 16x64, 16x64x128, 16x64x256, 16x128x128, 16x256, 24x64x128,
      24x128, 32x64x128, 40x64x128, 48x64x128, 48x128, 56x64x128, 56x128, 64x128x32, 64x128, 72x64x128, 72x128,
      80x64x128, 80x128, 88x64x128, 88x128, 96x64x128, 96x128, 96x256, 104x64x128, 104x128, 112x64x128, 112x128,
      112x192, 120x128, 128x64, 128x128x16, 136x128, 144x128, 144x192, 144x256, 152x64, 152x128, 160x128, 160x192,
      168x128, 176x128, 176x192, 176x256, 192x128, 200x128, 208x128, 224x128]}
  - {swap_ab: true, cluster: 1x2, tile: [128x128, 160x256, 192x128, 208x128, 224x128, 240x128, 256x128]}
  - {swap_ab: true, cluster: 1x2, pingpong: true, tile: [208x128]}
  - {swap_ab: true, cluster: 1x4, tile: [48x64x128, 72x128, 96x128, 112x64, 144x128, 152x64]}
  - {swap_ab: true, cluster: 2x1, tile: [72x128, 96x128, 112x128, 136x256, 144x128, 144x256, 160x256, 176x256, 192x256,
      248x128]}
  - {swap_ab: true, cluster: 2x4, tile: [72x64, 96x64]}
  - {swap_ab: true, cluster: 4x2, tile: [80x128]}
  - {swap_ab: true, scheduler: stream_k, tile: [16x64x128]}
  - {swap_ab: true, split_k: 2, tile: [8x64x128, 64x64x128, 64x128, 72x64x128, 112x128, 128x64x128, 144x128, 176x128]}
  - {swap_ab: true, split_k: 3, tile: [8x64x128]}
  - {swap_ab: true, split_k: 4, tile: [8x64x128, 16x64x128, 16x128x128, 32x64x128, 48x64x128, 64x128]}
  - {swap_ab: true, split_k: 8, tile: [8x64x128]}
x-forward_with_terms: &forward_with_terms
  - {tile: [16x16x256, 16x32x256, 64x48x128, 64x64x128, 64x80x128, 64x96x128, 64x128, 64x160, 64x192, 64x256, 128x128]}
  - {cluster: 1x2, tile: [256x144, 256x160]}
  - {cluster: 1x4, tile: [64x32x128]}
  - {cluster: 2x1, tile: [128x96, 128x224, 128x256]}
  - {cluster: 2x1, pingpong: true, tile: [128x128]}
  - {cluster: 2x2, tile: [64x64x128]}
  - {pingpong: true, tile: [128x128]}
  - {split_k: 4, tile: [64x32x128, 64x64x128]}
  - {swap_ab: true, tile: [8x64x128, 16x64x256, 32x64x128, 72x64x128, 72x128, 80x64x128, 80x128, 96x64x128, 96x128,
      112x64x128, 112x128, 136x128, 144x128, 144x192, 144x256, 160x128, 160x192, 176x128, 176x192, 224x128]}
  - {swap_ab: true, cluster: 1x2, tile: [128x128, 208x128, 256x128]}
  - {swap_ab: true, cluster: 1x4, tile: [96x128]}
  - {swap_ab: true, cluster: 2x1, tile: [112x128, 136x256]}
  - {swap_ab: true, split_k: 2, tile: [64x64x128, 72x64x128, 128x64x128]}
  - {swap_ab: true, split_k: 3, tile: [8x64x128]}
  - {swap_ab: true, split_k: 4, tile: [16x64x128, 64x128]}
  - {swap_ab: true, split_k: 8, tile: [8x64x128]}
x-gated: &gated
  - {tile: [16x32x256, 16x64x128, 32x64x128, 64x64x128, 64x96x128, 64x128, 64x160, 64x192, 64x256, 128x256, 192x160]}
  - {cluster: 1x4, tile: [64x32x128]}
  - {cluster: 2x1, tile: [128x224, 128x256]}
  - {cluster: 2x1, pingpong: true, tile: [128x128, 128x192]}
  - {cluster: 2x2, tile: [64x64x128]}
  - {pingpong: true, tile: [128x128]}
  - {split_k: 2, tile: [16x64x128, 64x64x128]}
  - {split_k: 4, tile: [16x32x128, 64x32x128, 64x64x128]}
  - {split_k: 8, tile: [16x32x128]}
  - {swap_ab: true, tile: [16x128x128, 32x128x128, 64x128, 64x256, 96x128, 96x256, 144x128, 160x128, 160x256, 176x128,
      208x128]}
  - {swap_ab: true, cluster: 1x2, tile: [144x256, 192x128]}
  - {swap_ab: true, cluster: 1x4, tile: [96x128]}
  - {swap_ab: true, cluster: 2x1, tile: [112x128, 112x256, 128x256, 136x256, 144x256, 176x256]}
  - {swap_ab: true, split_k: 2, tile: [16x128x128]}
  - {swap_ab: true, split_k: 3, tile: [96x128]}
  - {swap_ab: true, split_k: 4, tile: [16x128x128]}
x-unswapped: &unswapped
  - {tile: [16x32x256, 16x64x128, 16x128x128, 32x64x128, 64x64x128, 64x96x128, 64x128, 64x160, 64x192, 128x128, 128x256,
      192x128, 192x160]}
  - {cluster: 1x2, tile: [256x160]}
  - {cluster: 1x4, tile: [64x32x128]}
  - {cluster: 2x1, tile: [128x96, 128x192, 128x224, 128x256, 192x192]}
  - {cluster: 2x1, pingpong: true, tile: [128x128, 128x192]}
  - {pingpong: true, tile: [128x128, 128x160]}
  - {split_k: 2, tile: [16x64x128]}
  - {split_k: 4, tile: [16x32x128, 64x32x128, 64x64x128]}
x-input_gradient: &input_gradient
  - {tile: [16x16x256, 16x32x256, 32x32x256, 64x48x128, 64x64, 64x64x128, 64x80x128, 64x96x128, 64x128x16, 64x128,
      64x160, 64x192, 64x256x16, 64x256, 128x32x128, 128x48x128, 128x80, 128x96, 128x112, 128x144, 128x192, 128x256,
      192x64, 192x128, 192x192]}
  - {cluster: 1x2, tile: [256x128, 256x144, 256x160]}
  - {cluster: 1x2, scheduler: stream_k, tile: [192x128]}
  - {cluster: 1x4, tile: [64x32x128]}
  - {cluster: 2x1, tile: [128x64, 128x80, 128x96, 128x112, 128x128, 128x160, 128x224, 128x256]}
  - {cluster: 2x1, pingpong: true, tile: [128x64, 128x128, 128x192]}
  - {cluster: 2x1, scheduler: stream_k, tile: [128x128, 128x192]}
  - {cluster: 2x1, split_k: 2, tile: [64x32x128, 128x128]}
  - {cluster: 2x2, tile: [64x64x128]}
  - {cluster: 4x1, tile: [32x16x256, 64x16x128, 64x64x128, 128x32]}
  - {pingpong: true, tile: [64x128x32, 64x128, 128x128x32, 128x128]}
  - {split_k: 2, tile: [64x64x128, 128x128, 128x192, 128x256]}
  - {split_k: 2, scheduler: stream_k, tile: [64x128, 128x128]}
  - {split_k: 3, tile: [128x128, 128x192]}
  - {split_k: 4, tile: [64x16x128, 64x32x128, 64x64x128, 128x64, 128x128, 128x256, 192x128]}
  - {split_k: 8, tile: [16x16x128, 64x16x128, 128x128, 128x256]}
  - {swap_ab: true, tile: [8x64x128, 8x64x256, 16x64x128, 32x64x128, 48x64x128, 48x128, 56x64x128, 56x128, 64x128,
      72x128, 80x64x128, 80x128, 88x64x128, 88x128, 96x64x128, 96x128, 104x64x128, 104x128, 112x128, 120x128, 128x64,
      136x128, 144x128, 144x192, 152x64, 152x128, 160x128, 160x192, 168x128, 176x128, 200x128, 208x128]}
  - {swap_ab: true, cluster: 1x2, tile: [80x128, 208x128, 216x128, 224x128, 240x128, 256x128]}
  - {swap_ab: true, cluster: 1x2, scheduler: stream_k, tile: [208x128]}
  - {swap_ab: true, cluster: 1x4, tile: [48x64x128, 72x128, 96x128, 112x64, 152x64, 184x64]}
  - {swap_ab: true, cluster: 2x1, tile: [72x128, 96x192, 96x256, 112x128, 136x256, 160x256, 176x256, 192x256]}
  - {swap_ab: true, cluster: 2x4, tile: [72x64, 96x64, 136x64]}
  - {swap_ab: true, cluster: 4x1, tile: [96x64]}
  - {swap_ab: true, cluster: 4x2, tile: [80x128]}
  - {swap_ab: true, pingpong: true, tile: [160x128]}
  - {swap_ab: true, scheduler: stream_k, tile: [112x256, 144x128, 176x128, 216x128]}
  - {swap_ab: true, split_k: 2, tile: [8x64x128, 32x64x128, 64x128, 96x64x128, 112x128, 112x256, 144x128, 144x256,
      168x128, 176x128, 208x128]}
  - {swap_ab: true, split_k: 3, tile: [16x64x128, 64x128, 96x128, 112x256]}
  - {swap_ab: true, split_k: 4, tile: [8x64x128, 16x64x128, 16x128, 32x128, 64x128, 96x128, 96x256, 144x128, 176x128]}
  - {swap_ab: true, split_k: 8, tile: [8x64x128, 16x128, 64x128, 96x128]}
x-weight_gradient: &weight_gradient
  - {tile: [64x16x128, 64x32x128, 64x64x32, 64x64, 64x64x128, 64x96, 64x128x16, 64x128x32, 64x128, 64x256x32, 128x64x32,
      128x64, 128x80, 128x96, 128x112, 128x128x32, 128x128, 128x144, 128x160, 128x176, 128x192, 128x256x16, 128x256x32,
      128x256, 192x64, 192x96, 192x128, 192x192]}
  - {cluster: 1x2, tile: [256x96, 256x128, 256x160, 256x192]}
  - {cluster: 1x4, tile: [64x64, 64x160, 128x64]}
  - {cluster: 2x1, tile: [128x32, 128x64, 128x96, 128x128, 128x160, 128x192, 128x224, 128x256, 192x192]}
  - {cluster: 2x1, pingpong: true, tile: [128x128, 128x192]}
  - {cluster: 2x1, split_k: 2, tile: [128x128]}
  - {cluster: 2x2, tile: [128x64, 128x128]}
  - {cluster: 4x1, tile: [64x16x128, 64x32, 64x128]}
  - {cluster: 4x2, tile: [64x96]}
  - {pingpong: true, tile: [64x192, 128x128x32, 128x128, 128x192x32, 128x192]}
  - {scheduler: stream_k, tile: [128x64, 128x128]}
  - {split_k: 2, tile: [64x64x128, 64x128, 128x64, 128x128, 128x192, 128x256, 192x96, 192x128]}
  - {split_k: 2, scheduler: stream_k, tile: [128x128]}
  - {split_k: 3, tile: [128x128]}
  - {split_k: 4, tile: [64x16x128, 64x64x128, 128x32, 128x64, 128x128]}
  - {split_k: 8, tile: [64x32x128, 64x64x128, 128x128]}
  - {swap_ab: true, tile: [16x64x128, 32x64x128, 80x128, 96x64, 96x128, 112x128, 160x128]}
  - {swap_ab: true, cluster: 1x2, tile: [16x128, 96x192, 160x256, 256x128]}
  - {swap_ab: true, cluster: 1x4, tile: [16x64x128, 96x128, 160x64]}
  - {swap_ab: true, cluster: 2x1, tile: [160x256, 192x256]}
  - {swap_ab: true, cluster: 4x2, tile: [96x128]}
  - {swap_ab: true, split_k: 4, tile: [16x64x128, 32x64x128]}
x-weight_gradient_with_terms: &weight_gradient_with_terms
  - {tile: [64x32x128, 64x64, 64x128, 128x96, 128x128, 192x128]}
  - {cluster: 2x1, tile: [128x64, 128x160, 128x192, 128x224, 128x256, 192x192]}
  - {cluster: 2x1, pingpong: true, tile: [128x128]}
  - {pingpong: true, tile: [64x128, 128x128x32, 128x128, 128x192]}
  - {split_k: 2, tile: [128x128]}
  - {split_k: 4, tile: [64x16x128, 128x64]}
  - {swap_ab: true, tile: [32x64x128]}
  - {swap_ab: true, split_k: 4, tile: [16x64x128]}
x-fp8: &fp8
  - {tile: [64x48x256, 64x64x256, 64x80x256, 64x96x256, 64x128x128, 64x160x128, 64x192x128, 128x64x128, 128x96x128,
      128x128x128]}
  - {cluster: 1x2, tile: [256x144x128]}
  - {cluster: 1x4, tile: [64x32x256]}
  - {cluster: 2x1, tile: [128x128x128, 128x160x128, 128x192x128, 128x256x128]}
  - {cluster: 2x1, pingpong: true, tile: [128x128x128]}
  - {pingpong: true, tile: [64x128x128, 128x128x128]}
  - {split_k: 2, tile: [64x64x256, 128x64x128]}
  - {swap_ab: true, tile: [8x64x256, 16x128x128, 32x64x256, 72x64x256, 72x128x128, 80x128x128, 96x64x256, 96x128x128,
      112x64x256, 112x128x128, 144x128x128, 160x128x128, 176x128x128]}
  - {swap_ab: true, cluster: 1x2, tile: [208x128x128, 224x128x128, 256x128x128]}
  - {swap_ab: true, cluster: 1x4, tile: [96x128x128]}
  - {swap_ab: true, cluster: 2x1, tile: [112x128x128]}
  - {swap_ab: true, split_k: 2, tile: [8x64x256, 16x64x256, 64x64x256, 72x64x256, 128x64x256]}
  - {swap_ab: true, split_k: 3, tile: [8x64x256]}
  - {swap_ab: true, split_k: 4, tile: [16x64x256, 64x64x256]}
  - {swap_ab: true, split_k: 8, tile: [8x64x256]}
x-ragged_m: &ragged_m
  - {tile: [16x64x128, 16x64x256, 16x128x128, 16x256, 32x128x128, 32x256, 64x128, 64x128x128, 64x256, 128x128, 128x192,
      128x256, 192x128, 192x192, 192x256]}
  - {cluster: 1x2, tile: [128x256]}
  - {cluster: 1x2, pingpong: true, tile: [128x128]}
  - {pingpong: true, tile: [64x128, 64x256, 128x128, 128x192]}
  - {scheduler: dynamic, tile: [128x256]}
x-gathered_m: &gathered_m
  - {tile: [16x64x256, 16x128x128, 16x256, 32x128x128, 32x256, 64x128, 64x128x128, 64x256, 128x128, 128x192, 128x256]}
  - {pingpong: true, tile: [64x256, 128x128]}
x-ragged_k: &ragged_k
  - {tile: [128x256x32, 128x256]}
  - {cluster: 2x1, scheduler: dynamic, tile: [128x256]}
  - {pingpong: true, tile: [128x128x32, 128x128]}
  - {pingpong: true, scheduler: dynamic, tile: [128x128, 128x192]}
  - {scheduler: dynamic, tile: [128x256x32, 128x256, 192x192]}
x-block_scaled: &block_scaled
  - {tile: [128x128]}
  - {cluster: 2x1, tile: [128x256]}
  - {swap_ab: true, tile: [16x64x256, 64x128x256]}
  - {swap_ab: true, split_k: 2, tile: [16x64x256, 32x64x256]}
x-fp8_blocks: &fp8_blocks
  - {tile: [64x32x256, 64x64x256, 64x80x256, 64x128x256, 128x80, 128x96, 128x112, 128x128, 128x128x256, 128x160, 128x256,
      192x128]}
  - {cluster: 2x1, tile: [128x96, 128x192, 128x224, 128x256]}
  - {cluster: 1x2, tile: [128x256, 256x128]}
  - {split_k: 2, tile: [64x32x256, 64x64x256, 128x128]}
  - {split_k: 4, tile: [64x64x256]}
  - {swap_ab: true, tile: [8x64x256, 16x64x256, 32x64x256, 48x128]}
  - {swap_ab: true, split_k: [2, 4], tile: [32x64x256]}
  - {swap_ab: true, split_k: 3, tile: [16x64x256]}
x-fp8_blocks_gated: &fp8_blocks_gated
  - {tile: [16x32x256, 64x64x256, 64x128x256, 128x128, 192x128]}
  - {cluster: 2x1, tile: [128x256]}
  - {split_k: 4, tile: [64x64x256]}
x-fp8_blocks_grouped: &fp8_blocks_grouped
  - {tile: [64x64x256, 64x128x256, 128x128, 128x192, 128x256, 192x128]}
  - {cluster: 1x2, tile: [128x256, 192x128]}
  - {swap_ab: true, tile: [16x64x256, 32x128x256]}
x-fp8_blocks_gathered: &fp8_blocks_gathered
  - {tile: [16x256, 64x256, 128x256]}
  - {cluster: 2x1, tile: [128x256]}
  - {split_k: 2, tile: [16x256]}
x-packed: &packed
  - {cluster: 1x1, tile: [16x64x256, 32x64x128, 64x64x128, 64x128x128, 128x64x64], split_k: [1, 2, 3]}
  - {cluster: 1x1, tile: [16x64x256, 64x64x128], split_k: [4, 8]}
  - {cluster: 1x1, tile: [16x64x256, 64x64x128, 64x128x128, 256x128x64], scheduler: stream_k}
  - {cluster: 1x1, tile: [96x128x128, 128x128x128, 192x128x64, 128x192x128, 256x128x64]}
  - {cluster: 1x1, tile: 128x128x128, split_k: 2}
  - {cluster: 1x2, tile: [192x128x128, 256x128x64]}
x-packed_gated: &packed_gated
  - {cluster: 1x1, tile: 16x128x128, split_k: [1, 2]}
  - {cluster: 1x1, tile: [32x128x128, 48x256x128, 128x256x64]}
x-packed_grouped: &packed_grouped
  - {cluster: 1x1, tile: [16x64x256, 48x64x128, 48x128x128, 128x128x128, 256x128x64]}
  - {cluster: 1x1, tile: 16x64x256, split_k: 2}

kernels:
  forward: {op: gemm, configs: *forward}
  bias: {op: gemm, epilogue: c+rowvec_bias+colvec_scale, configs: *forward_with_terms}
  gelu: {op: gemm_act, activation: gelu_tanh_approx, epilogue: rowvec_bias, configs: *forward_with_terms}
  swiglu: {op: gemm_gated, gate_layout: concat, configs: *gated}
  interleaved: {op: gemm_gated, configs: *unswapped}
  residual_norm: {op: gemm_sq_reduce, epilogue: c+rowvec_scale, configs: *unswapped}
  input_grad: {op: gemm, layout: knn, configs: *input_gradient}
  weight_grad: {op: gemm, layout: mnn, configs: *weight_gradient}
  weight_grad_sum: {op: gemm, layout: mnn, out_dtype: fp32, epilogue: add_to_output,
    configs: *weight_gradient_with_terms}
  fp8: {op: gemm, dtype: e4m3, epilogue: rowvec_scale+colvec_scale, configs: *fp8}
  fp8_fast: {op: gemm, dtype: e4m3, accumulate: fast, epilogue: rowvec_scale+colvec_scale, configs: *fp8}
  moe: {op: gemm, ragged: m, configs: *ragged_m}
  moe_input_grad: {op: gemm, ragged: m, layout: knn, configs: *ragged_m}
  moe_gather: {op: gemm, ragged: m+gather, configs: *gathered_m}
  moe_up: {op: gemm_gated, gate_layout: concat, ragged: m+gather, epilogue: preact, configs: *gathered_m}
  moe_weight_grad: {op: gemm, ragged: k, layout: mnn, configs: *ragged_k}
  mxfp8: {op: gemm_amax, dtype: e4m3, out_dtype: bf16, configs: *block_scaled}
  nvfp4: {op: gemm_amax, dtype: e2m1, sf_dtype: e4m3, out_dtype: bf16, configs: *block_scaled}
  block_fp8: {op: gemm, dtype: e4m3, b_scale: 128x128, configs: *fp8_blocks}
  block_fp8_swiglu: {extends: block_fp8, op: gemm_gated, gate_layout: concat, configs: *fp8_blocks_gated}
  block_fp8_moe: {extends: block_fp8, ragged: m, configs: *fp8_blocks_grouped}
  block_fp8_moe_up: {extends: block_fp8_swiglu, ragged: m+gather, epilogue: out_scale, configs: *fp8_blocks_gathered}
  int4: {op: gemm, b_dtype: int4, swap_ab: true, configs: *packed}
  mxfp4_moe: {op: gemm, b_dtype: mxfp4, swap_ab: true, ragged: m, configs: *packed_grouped}
  mxfp4_moe_up: {extends: mxfp4_moe, op: gemm_gated, gate_layout: concat, ragged: m+gather, configs: *packed_gated}
