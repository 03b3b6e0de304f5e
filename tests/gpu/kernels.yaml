# The variants that the GPU tests call. docs/contributing.md says how to build and use them.
package: {name: cubinery-gpu-tests, version: 0.1.0}
arch: [sm_90a]
defaults: {dtype: bf16, tile: 128x128, cluster: 1x1, pingpong: false, swap_ab: false, split_k: 1}
kernels:
  every_term:
    op: gemm
    epilogue: c+rowvec_bias+colvec_bias+rowvec_scale+colvec_scale
    scheduler: [static, dynamic, grid]
  backward: {op: gemm, layout: [knn, mnn]}
  bias_grad: {op: gemm, layout: mnn, tile: 16x64x128, swap_ab: true, split_k: 4}
  half: {op: gemm, dtype: fp16, epilogue: c}
  adding: {op: gemm, out_dtype: fp32, epilogue: add_to_output}
  stream_k: {extends: adding, scheduler: stream_k, split_k: [1, 2]}
  stochastic:
    op: gemm
    epilogue: c+stochastic
    c_dtype: fp32
    configs: [{tile: 128x128, pingpong: false}, {tile: 64x128, pingpong: true}]

  ragged_m: {op: gemm, ragged: m, epilogue: rowvec_bias, scheduler: [static, dynamic]}
  ragged_k: {op: gemm, ragged: k, layout: mnn, scheduler: [static, dynamic]}
  gather_m: {op: gemm, ragged: m+gather, epilogue: rowvec_bias}
  gather_k: {op: gemm, ragged: k+gather, layout: mnn}

  activations:
    op: gemm_act
    activation: [none, relu, relu_sq, silu, gelu_tanh_approx, gelu_erf, quick_gelu, tanh]
    epilogue: rowvec_bias+preact
  gates: {op: gemm_gated, activation: [swiglu, swiglu_oai, reglu, geglu, glu], epilogue: preact}
  concat: {op: gemm_gated, gate_layout: concat, epilogue: preact}
  square_sum: {op: gemm_sq_reduce, epilogue: c+rowvec_scale}

  # With the above, what the twelve models of test_models.py need.
  conv1d: {op: gemm, layout: knn, epilogue: rowvec_bias}
  conv1d_gelu: {op: gemm_act, layout: knn, activation: gelu_tanh_approx, epilogue: rowvec_bias}
  geglu: {op: gemm_gated, activation: geglu, gate_layout: concat, epilogue: preact}
  experts_up: {op: gemm_gated, layout: [kkn, knn], gate_layout: concat, ragged: m+gather, epilogue: rowvec_bias+preact}
  experts_transposed: {op: gemm, layout: knn, ragged: [m, m+gather], epilogue: rowvec_bias}

  fp8: {op: gemm, dtype: e4m3, out_dtype: [bf16, e4m3, e5m2], epilogue: rowvec_scale+colvec_scale}
  fp8_fast: {op: gemm, dtype: e4m3, accumulate: fast}
  mxfp8: {op: gemm_amax, dtype: e4m3}
  nvfp4: {op: gemm_amax, dtype: e2m1, sf_dtype: e4m3, out_dtype: [fp32, e2m1]}

  block_fp8: {op: gemm, dtype: e4m3, b_scale: 128x128, ragged: [none, m, masked, m+indices]}
  block_fp8_rows: {op: gemm, dtype: e4m3, b_scale: 1x128, configs: [{}, {out_dtype: fp32, epilogue: add_to_output}]}
  block_fp8_up: {extends: block_fp8, op: gemm_gated, gate_layout: concat, ragged: m+gather, epilogue: out_scale, tile: 128x256}
  deep_gemm_bf16:
    op: gemm
    configs:
      - {ragged: masked}
      - {ragged: m+indices, layout: [kkn, knn]}
      - {layout: mnn, out_dtype: fp32, epilogue: add_to_output}
  quantize_fp8: {entry: "cubinery:quantize_fp8", params: {dtype: bf16, block: [128, null]}}

  # Forms in tilings as unlike as can be. An fp32 result shows the last bit.
  unlike_tilings:
    op: gemm_act
    activation: gelu_erf
    epilogue: c+rowvec_bias+colvec_scale
    dtype: [bf16, fp16]
    out_dtype: fp32
    configs:
      - {tile: 128x256, cluster: 2x1}
      - {tile: 64x96x32, pingpong: true}
      - {tile: 24x64x256, swap_ab: true}
      - {tile: 104x192, swap_ab: true}
  unlike_fp8_tilings:
    op: gemm
    dtype: e4m3
    accumulate: [exact, fast]
    epilogue: rowvec_bias+rowvec_scale
    out_dtype: fp32
    configs: [{tile: 128x256}, {tile: 64x64, pingpong: true}, {tile: 24x64x256, swap_ab: true}]
  unlike_block_fp8_tilings:
    extends: block_fp8
    ragged: none
    out_dtype: fp32
    configs: [{tile: 128x256, cluster: 2x1}, {tile: 64x112x256}, {tile: 24x64x256, swap_ab: true}]

  clamped: {op: gemm_gated, activation: swiglu_oai, layout: knn, ragged: m+gather, epilogue: rowvec_bias+preact+limit}
  dact: {op: gemm_dact, activation: gelu_erf, layout: knn, epilogue: colvec_scale+postact+colvec_reduce}
  dgated:
    op: gemm_dgated
    layout: knn
    gate_layout: [interleaved, concat]
    configs:
      - {ragged: m+gather, epilogue: colvec_scale+postact+colvec_reduce+limit}
      - {activation: geglu, tile: 40x64, swap_ab: true, epilogue: postact}

  # With `soft_cap`, what the guides build, for test_guides.py.
  guides: {op: gemm, epilogue: [none, rowvec_bias], tile: [16x64, 128x256], cluster: auto, pingpong: auto, swap_ab: auto, split_k: auto}

  # The functions of fusions.py.
  soft_cap:
    op: gemm
    function: fusions:soft_cap
    configs: [{epilogue: [none, c+stochastic]}, {tile: 24x64, swap_ab: true}, {tile: 64x96, pingpong: true}]
  indexed:
    op: gemm
    function: fusions:indexed
    out_dtype: fp32
    configs: [{ragged: m+gather}, {tile: 40x128, swap_ab: true, epilogue: c}, {layout: mnn, ragged: k}]
  curves: {op: gemm, function: fusions:curves, out_dtype: fp32, tile: 64x32}
  reductions: {op: gemm, function: fusions:reductions, configs: [{ragged: none}, {ragged: m, tile: 32x64, split_k: 2}]}
  only_reductions: {op: gemm, function: fusions:only_reductions, tile: 128x208}
  twisted_gate:
    op: gemm
    function: fusions:twisted_gate
    gate_layout: [interleaved, concat]
    configs: [{swap_ab: false}, {tile: 16x128, swap_ab: true}]
  tables: {op: gemm, function: fusions:tables}
  gate_with_sums: {op: gemm, function: fusions:gate_with_sums, gate_layout: [interleaved, concat]}
  rotary: {op: gemm, function: cubinery_aot.epilogue.rotary:rotary, configs: [{swap_ab: false}, {tile: 16x64, swap_ab: true}]}
  on_other_formats:
    op: gemm
    configs:
      - {function: fusions:twisted_gate, dtype: e4m3, b_scale: 128x128, gate_layout: concat, epilogue: out_scale, tile: 128x256}
      - {function: [fusions:soft_cap, fusions:reductions], b_dtype: int4, tile: 16x64, swap_ab: true}
      - {function: cubinery_aot.epilogue.rotary:rotary, ragged: m+gather, tile: [8x64, 40x128], swap_ab: true}
      - {function: fusions:reductions, ragged: masked, tile: 64x64}
      - {function: fusions:tables, scheduler: stream_k, tile: 64x64}

  loss:
    op: gemm
    dtype: [bf16, fp16]
    configs:
      - {function: [cubinery_aot.epilogue.loss:statistics, cubinery_aot.epilogue.loss:exponentials]}
      - {function: cubinery_aot.epilogue.loss:input_gradient, layout: knn}
      - {layout: mnn, epilogue: c}
  loss_labels: {entry: "cubinery:add_rows", params: {dtype: [bf16, fp16]}}
  loss_rows: {entry: "cubinery:combine", params: {dtype: bf16, weights_dtype: fp32}}
  loss_in_bf16:
    op: gemm
    configs:
      - {function: [cubinery_aot.epilogue.loss:capped_statistics, cubinery_aot.epilogue.loss:capped_exponentials]}
      - {function: cubinery_aot.epilogue.loss:exponentials, ragged: m}

  pack_codes: {entry: "cubinery:pack_codes"}
  packed:
    op: gemm
    swap_ab: true
    tile: 32x64
    epilogue: rowvec_bias
    configs:
      - {dtype: [bf16, fp16], b_dtype: [int4, mxfp4, nvfp4]}
      - {b_dtype: [int4, mxfp4, nvfp4], ragged: m}
      - {b_dtype: [int4, nvfp4], ragged: m+gather}
  packed_gated:
    op: gemm_gated
    swap_ab: true
    tile: 32x128
    gate_layout: concat
    configs:
      - {b_dtype: int4}
      - {b_dtype: [int4, mxfp4], ragged: m+gather}
      - {b_dtype: mxfp4, ragged: m+gather, gate_layout: interleaved, activation: swiglu_oai, epilogue: rowvec_bias+limit}
