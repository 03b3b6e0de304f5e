# The GEMMs of a Llama layer and of a mixture-of-experts layer, forward and backward, with FP8 and block-scaled forms.
# docs/reference/manifest.md explains the keys. An entry that lists no tiles gets those of `tile: auto`.
package: {name: cubinery-kernels, version: 0.2.0}
arch: [sm_90a]
cuda: 12
defaults: {dtype: bf16}

# For the layers of fewer models, a few tilings from decode to training.
x-few: &few
  - {swap_ab: true, cluster: 1x1, tile: [16x64x128, 48x64x128, 96x128, 144x128, 176x128]}
  - {swap_ab: true, tile: 8x64x128, split_k: 4}
  - {tile: [64x64x128, 128x256]}
  - {tile: 64x64x128, split_k: 4}
  - {tile: [64x128, 128x128], pingpong: true}
x-few-gated: &few_gated
  - {swap_ab: true, cluster: 1x1, tile: [16x128x128, 64x128, 96x128, 144x128]}
  - {tile: [16x32x256, 64x64x128, 128x256]}
  - {tile: 64x64x128, split_k: 4}
  - {tile: 128x128, pingpong: true}

kernels:
  linear:
    op: gemm
    configs:
      - {epilogue: [none, c+rowvec_bias+colvec_scale]}
      - {dtype: fp16, epilogue: c+rowvec_bias}
  input_grad: {op: gemm, layout: knn}
  conv1d: {op: gemm, layout: knn, epilogue: rowvec_bias, configs: *few}
  weight_grad: {op: gemm, layout: mnn}
  input_grad_fp16:  # And Conv1D.
    extends: conv1d
    dtype: fp16
    configs: [{swap_ab: true, cluster: 1x1, tile: 16x64x128}, {tile: [64x64x128, 128x256]}, {tile: 128x128, pingpong: true}]
  weight_grad_fp16: {extends: weight_grad, dtype: fp16, configs: [{tile: [64x64, 128x256]}, {tile: 128x128, pingpong: true}]}
  weight_grad_sum: {op: gemm, layout: mnn, out_dtype: fp32, epilogue: add_to_output}

  gelu:
    op: gemm_act
    activation: gelu_tanh_approx
    epilogue: rowvec_bias
    configs: [{tile: auto}, {tile: 128x192, cluster: 2x1, pingpong: true}]
  exact_gelu: {op: gemm_act, activation: gelu_erf, epilogue: rowvec_bias, configs: *few}
  geglu: {op: gemm_gated, activation: geglu, gate_layout: concat, configs: *few_gated}
  swiglu_fp16: {op: gemm_gated, activation: swiglu, gate_layout: concat, dtype: fp16, configs: *few_gated}
  swiglu: {op: gemm_gated, activation: swiglu, gate_layout: [interleaved, concat]}
  swiglu_training: {extends: swiglu, gate_layout: concat, epilogue: colvec_scale+preact}
  swiglu_clamped: {op: gemm_gated, activation: swiglu_oai, epilogue: rowvec_bias+limit, tile: 128x128}
  geglu_training: {extends: geglu, epilogue: preact, configs: &training [{tile: 128x128, pingpong: true}]}
  gelu_training: {extends: gelu, activation: [gelu_tanh_approx, gelu_erf], epilogue: rowvec_bias+preact, configs: *training}

  # A fused RMSNorm: the first GEMM sums the squares, and the next one, `linear` or `swiglu_training`, scales its rows.
  residual_norm: {op: gemm_sq_reduce, epilogue: c+rowvec_scale}

  moe_up: {op: gemm_gated, activation: swiglu, gate_layout: concat, ragged: m+gather, epilogue: preact}
  moe_up_many:  # For many tokens, which `moe` copies to their rows first.
    extends: moe_up
    ragged: m
    configs: [{tile: [64x128x128, 128x256]}, {tile: 128x192, pingpong: true}]
  moe_route: {entry: "cubinery:route"}
  moe_combine: {entry: "cubinery:combine", params: {dtype: [bf16], weights_dtype: [bf16, fp32]}}
  moe_linear: {op: gemm, ragged: [m, m+gather]}
  moe_linear_biased: {extends: moe_linear, epilogue: rowvec_bias, tile: 64x128x128}
  moe_input_grad: {op: gemm, layout: knn, ragged: [m, m+gather]}
  moe_biased: {extends: moe_input_grad, epilogue: rowvec_bias, tile: [16x64x256, 64x128x128, 128x256]}
  moe_weight_grad: {op: gemm, layout: mnn, ragged: [k, k+gather]}
  moe_clamped_up:
    extends: moe_up
    activation: swiglu_oai
    gate_layout: interleaved
    layout: knn
    epilogue: rowvec_bias+preact+limit
    tile: [16x64x256, 64x128x128, 128x256]
  moe_clamped_up_many: {extends: moe_clamped_up, ragged: m, tile: 128x256}

  # The gradient of a down projection's input, with the derivative of the activation before it.
  gelu_grad: {op: gemm_dact, activation: [gelu_tanh_approx, gelu_erf], layout: knn, tile: 128x128, pingpong: true}
  swiglu_grad:
    op: gemm_dgated
    gate_layout: concat
    layout: knn
    configs: [{tile: [64x64x128, 128x256]}, {tile: 128x128, pingpong: true}]
  swiglu_grad_interleaved: {op: gemm_dgated, layout: knn, tile: 128x128}
  geglu_grad: {extends: swiglu_grad, activation: geglu, configs: [{tile: 128x256}]}
  moe_swiglu_grad:
    op: gemm_dgated
    ragged: m
    configs:
      - &swiglu_rows {gate_layout: concat, layout: knn, epilogue: colvec_scale+postact+colvec_reduce, tile: 128x256}
      - {<<: *swiglu_rows, tile: 128x128, pingpong: true}
      - {activation: swiglu_oai, epilogue: colvec_scale+postact+colvec_reduce+limit, tile: 128x128}

  # Epilogues written as a user writes them: a QKV projection with the rotary embedding, and `linear_cross_entropy`.
  rotary:
    op: gemm
    function: cubinery_aot.epilogue.rotary:rotary
    configs: [{tile: 16x64x128}, {tile: [64x128, 128x192], pingpong: true}]
  loss:
    op: gemm
    configs:
      - {function: cubinery_aot.epilogue.loss:statistics, tile: 128x192, pingpong: true}
      - {function: cubinery_aot.epilogue.loss:exponentials, tile: 128x192, pingpong: true}
      - {function: cubinery_aot.epilogue.loss:exponentials, ragged: m, tile: 128x128}
      - {function: cubinery_aot.epilogue.loss:capped_statistics, tile: 192x128}
      - {function: cubinery_aot.epilogue.loss:capped_exponentials, tile: 192x128}
      - {function: cubinery_aot.epilogue.loss:input_gradient, layout: knn, tile: 128x256}
      - {layout: mnn, epilogue: c, tile: 128x256}
  loss_labels: {entry: "cubinery:add_rows", params: {dtype: bf16}}

  fp8:
    op: gemm
    dtype: e4m3
    configs:
      - {accumulate: [exact, fast], epilogue: rowvec_scale+colvec_scale}
      - {accumulate: fast, epilogue: rowvec_scale+colvec_scale, tile: 224x128, swap_ab: true, cluster: 1x2}
      - {tile: 128x128}  # Unused scales cost time only in large products.
      - {tile: 128x256, stages: 3}
  block_scaled:
    op: gemm_amax
    out_dtype: [fp32, bf16]
    configs:
      - {dtype: e4m3}                  # MXFP8
      - {dtype: e2m1}                  # MXFP4
      - {dtype: e2m1, sf_dtype: e4m3}  # NVFP4

  # FP8 with fp32 scales for blocks of 128, and what else DeepGEMM's calls need.
  block_fp8:
    op: gemm
    dtype: e4m3
    b_scale: 128x128
    configs:
      - {ragged: [none, m, masked]}
      - {ragged: m+gather, tile: 128x128}
      - {ragged: m+indices, tile: [128x128, 128x256]}
      - {epilogue: c+rowvec_bias+rowvec_scale+colvec_scale, tile: [16x64x256, 128x128]}
      - {out_dtype: [fp16, fp32], epilogue: rowvec_bias, tile: 128x128}
      - {op: gemm_sq_reduce, epilogue: c+rowvec_scale, tile: 128x128}
      - {op: gemm_act, activation: gelu_tanh_approx, epilogue: [rowvec_bias, rowvec_bias+out_scale], tile: 128x128}
  block_fp8_weight_grad:
    op: gemm
    dtype: e4m3
    b_scale: 1x128
    tile: 128x128
    configs: [{out_dtype: [bf16, fp32]}, {out_dtype: fp32, epilogue: add_to_output}]
  block_fp8_swiglu:
    op: gemm_gated
    gate_layout: concat
    dtype: e4m3
    b_scale: 128x128
    configs:
      - {ragged: [none, m+gather], epilogue: [none, out_scale]}
      - {ragged: [m, masked], epilogue: [none, out_scale], tile: 128x256}
      - {gate_layout: interleaved, epilogue: [none, out_scale], tile: 128x256}
      - {b_scale: 1x128, tile: 128x128}
      - {b_scale: 1x128, epilogue: out_scale, tile: 128x256}
  masked: {op: gemm, ragged: masked, tile: [64x128x128, 128x256]}
  masked_swiglu: {op: gemm_gated, gate_layout: concat, ragged: masked, tile: 128x256}
  padded_groups: {op: gemm, ragged: m+indices, layout: [kkn, knn], tile: 128x256}
  logits: {op: gemm, out_dtype: fp32, tile: [16x64x128, 128x128]}
  quantize_fp8: {entry: "cubinery:quantize_fp8", params: {dtype: [bf16, fp16, fp32], block: [128, null]}}

  # 4-bit weights. Most kinds have one tiling for decode and one for prefill.
  pack_codes: {entry: "cubinery:pack_codes"}
  four_bit:
    op: gemm
    epilogue: rowvec_bias
    configs:
      - {b_dtype: int4}
      - {b_dtype: int4, dtype: fp16, tile: [16x64x256, 64x128x128], split_k: 2}
      - {b_dtype: int4, dtype: fp16, tile: [16x64x256, 128x128x128, 256x128x64]}
      - {b_dtype: [mxfp4, nvfp4], tile: 16x64x256, split_k: 2}
      - {b_dtype: [mxfp4, nvfp4], tile: 256x128x64}
      - {b_dtype: [mxfp4, nvfp4], dtype: fp16, tile: 64x64x128}
      - {b_dtype: mxfp4, tile: 64x128x128}
  four_bit_fused:
    op: gemm
    b_dtype: int4
    tile: 64x128x64
    configs:
      - {epilogue: c+rowvec_bias+colvec_bias+rowvec_scale+colvec_scale}
      - {op: gemm_act, activation: gelu_tanh_approx, epilogue: rowvec_bias}
      - {op: gemm_sq_reduce, epilogue: c+rowvec_scale}
      - {op: gemm_gated}
  four_bit_swiglu:
    op: gemm_gated
    gate_layout: concat
    cluster: 1x1
    configs:
      - {b_dtype: int4, dtype: [bf16, fp16], tile: [16x128x128, 96x256x64]}
      - {b_dtype: mxfp4, tile: 64x128x128}
  four_bit_moe:
    op: gemm
    ragged: m
    epilogue: rowvec_bias
    configs:
      - {b_dtype: mxfp4}
      - {b_dtype: int4, tile: [16x64x256, 128x128x128]}
      - {b_dtype: [int4, mxfp4], dtype: fp16, tile: 48x64x128}
      - {b_dtype: [int4, mxfp4], ragged: m+gather, tile: 48x64x128}
      - {b_dtype: nvfp4, tile: 48x64x128}
  four_bit_moe_up:
    op: gemm_gated
    gate_layout: concat
    ragged: m+gather
    configs:
      - {b_dtype: mxfp4}
      - {b_dtype: mxfp4, activation: swiglu_oai, gate_layout: interleaved, epilogue: rowvec_bias+limit}
      - {b_dtype: int4, tile: [16x128x128, 96x256x64]}
      - {b_dtype: int4, dtype: fp16, tile: 48x128x128}
      - {b_dtype: [int4, mxfp4], ragged: m, tile: 48x128x128}
