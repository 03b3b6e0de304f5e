# Every value of every axis, and pairs of features. `cubinery verify` runs it all; the tests build a sample.
package: {name: cubinery-wide, version: 0.1.0}
arch: [sm_90a]
defaults: {op: gemm, dtype: bf16, tile: 128x128}

kernels:
  layouts:
    layout: [kkn, kkm, knn, knm, mkn, mkm, mnn, mnm]
    configs:
      - {dtype: bf16, tile: 128x192, cluster: 2x1, pingpong: true}
      - {dtype: fp16, out_dtype: fp32, tile: 256x128, cluster: 1x2}
      - {dtype: bf16, out_dtype: fp16, tile: 48x128, swap_ab: true}
  outputs: {out_dtype: [fp32, fp16, e4m3, e5m2], layout: [kkn, kkm], swap_ab: [false, true], tile: 64x64}
  tiles:
    epilogue: c+rowvec_bias
    configs:
      - {tile: [64x16, 64x256, 128x80, 192x192, 256x192, 128x128x32, 64x64x128, 64x32x256], layout: knn}
      - {tile: [64x256, 128x208, 192x128], pingpong: true, cluster: 1x1}
      - {tile: 128x128, cluster: [2x2, 4x1, 1x4], layout: [kkn, mnn]}
      - {tile: 128x96, cluster: [3x1, 1x2], stages: 2}
      - {tile: [16x256, 256x64], swap_ab: true, cluster: 1x2}
      - {tile: [192x208, 192x256], layout: [kkn, mnn], epilogue: none}
      - {tile: 256x192, swap_ab: true}
  shallow_tiles:
    tile: 128x128x16
    configs:
      - {layout: [kkn, knm, mkn, mnn], cluster: [1x1, 2x2]}
      - {dtype: fp16, epilogue: rowvec_bias, split_k: 2}
      - {tile: 128x256x16, epilogue: c+colvec_scale}
      - {tile: [8x64x16, 72x128x16], swap_ab: true}
      - {tile: 16x32x16, swap_ab: false}
      - {op: gemm_gated, gate_layout: [concat, interleaved], layout: [kkn, knn]}
      - {ragged: m}
      - {ragged: k, layout: mnn}
      - {scheduler: stream_k}
  fine_tiles:
    swap_ab: true
    configs:
      - {tile: [8x64, 72x128, 104x256], epilogue: [none, c+rowvec_bias+colvec_scale], cluster: 1x2}
      - {tile: 136x128, cluster: [1x4, 2x4], layout: knn, out_dtype: fp32, epilogue: add_to_output}
      - {tile: 88x64, pingpong: true, epilogue: c+stochastic, c_major: m}
      - {tile: 56x128, op: gemm_act, activation: silu, epilogue: preact, out_dtype: e4m3}
      - {tile: 40x128, dtype: e4m3, accumulate: [exact, fast]}
      - {tile: 24x64, op: gemm_amax, dtype: e2m1, out_dtype: e2m1}
      - {tile: [8x128, 72x256], op: gemm_gated, gate_layout: concat, layout: [kkn, knn], cluster: 2x1}
      - {tile: 40x128, op: gemm_gated, gate_layout: concat, dtype: e4m3}
      - {tile: 128x72, swap_ab: false, layout: kkm, op: [gemm, gemm_sq_reduce]}
  swapped_gates:
    op: gemm_gated
    gate_layout: concat
    swap_ab: true
    epilogue: c+rowvec_bias+colvec_bias+rowvec_scale+colvec_scale+preact
    configs: [{tile: 104x128, pingpong: true}, {tile: 80x256, c_major: m}, {tile: 56x128, split_k: 2}]
  stream_k:
    scheduler: stream_k
    configs:
      - {tile: 128x256, epilogue: c+rowvec_bias+colvec_scale}
      - {tile: 104x128, swap_ab: true, split_k: 3, layout: knn}
      - {tile: 64x96, cluster: 2x2, layout: mnm}
      - {tile: 192x128, op: gemm_sq_reduce, split_k: 2}
      - {tile: 16x64x128, op: gemm_gated, gate_layout: concat, epilogue: preact}
      - {tile: 128x128, dtype: e4m3}
  schedulers:
    scheduler: [dynamic, grid]
    ragged: [none, m, m+gather]
    epilogue: c
    configs: [{pingpong: false, cluster: 1x1}, {pingpong: true, cluster: 2x1}]
  splits:
    configs:
      - {split_k: [2, 3, 4], tile: [128x64, 64x64], epilogue: c+rowvec_bias}
      - {split_k: [2, 8], tile: 16x64, epilogue: [none, add_to_output+stochastic]}
      - {split_k: [3, 8], tile: [136x128, 72x256], swap_ab: true, epilogue: c+rowvec_bias+colvec_scale}
      - {split_k: [2, 5], tile: [128x256, 192x128], epilogue: c, layout: mnn}
      - {split_k: [12, 16], tile: [240x128, 16x64], swap_ab: true, epilogue: c+rowvec_bias, layout: knn}
      - {split_k: 8, tile: 128x128, cluster: 2x1}
      - {split_k: 4, tile: 128x192, cluster: 2x1, ragged: [none, m+gather], epilogue: c}
      - {split_k: 3, tile: 128x224, op: gemm_gated, gate_layout: concat, epilogue: c+preact}
      - {split_k: 2, cluster: [2x1, 2x2], layout: [kkn, mnm], scheduler: dynamic}
      - {split_k: 2, tile: [192x64, 256x64], out_dtype: fp32}
      - {split_k: 2, ragged: [m, m+gather], epilogue: c}
      - {split_k: 2, ragged: [k, k+gather], layout: mnn}
      - {split_k: 2, op: gemm_gated, gate_layout: [interleaved, concat], epilogue: preact, tile: [128x128, 64x64]}
      - {split_k: 2, op: gemm_sq_reduce, epilogue: c+rowvec_scale, tile: [128x128, 16x64]}
      - {split_k: 2, dtype: e4m3, tile: [128x128, 16x64], scheduler: grid}
      - {split_k: 4, op: gemm_amax, dtype: [e4m3, e2m1], tile: 16x128}
  short_tiles:
    swap_ab: false
    tile: [16x128, 32x64]
    configs:
      - {epilogue: c+rowvec_bias+colvec_scale, layout: knn}
      - {op: gemm_gated, gate_layout: [interleaved, concat], epilogue: c+preact}
      - {op: gemm_sq_reduce, epilogue: c+rowvec_scale}
      - {ragged: [m, m+gather], epilogue: colvec_bias, pingpong: [false, true]}
      - {dtype: e4m3, cluster: 2x1}

  c: {epilogue: c, c_dtype: [bf16, fp16, fp32], c_major: [n, m], layout: [kkn, kkm], tile: 128x256}
  vectors:
    epilogue: rowvec_bias+colvec_bias+rowvec_scale+colvec_scale
    swap_ab: [false, true]
    configs:
      - {rowvec_bias_dtype: fp32, colvec_bias_dtype: fp16, rowvec_scale_dtype: bf16, colvec_scale_dtype: fp16}
      - {rowvec_bias_dtype: fp16, colvec_bias_dtype: fp32, rowvec_scale_dtype: fp32, colvec_scale_dtype: bf16}
      - {rowvec_scale_dtype: fp16, tile: 256x128}
  adding:
    epilogue: [add_to_output, c+add_to_output]
    configs:
      - {out_dtype: fp32, tile: 128x256}
      - {out_dtype: bf16, pingpong: true}
      - {out_dtype: fp16, layout: mnm, swap_ab: true}
  stochastic:
    configs:
      - {epilogue: [stochastic, c+colvec_bias+add_to_output+stochastic], tile: 128x256}
      - {epilogue: stochastic, layout: [kkn, kkm], swap_ab: true}
      - {epilogue: stochastic, ragged: [m, m+gather]}
      - {epilogue: add_to_output+stochastic, ragged: k, layout: mnn}

  ragged_m:
    ragged: [m, m+gather]
    epilogue: c+rowvec_bias+colvec_bias+rowvec_scale+colvec_scale
    configs:
      - {tile: 128x256, cluster: 1x2, layout: knn}
      - {tile: 256x128, cluster: 2x1, dtype: fp16, out_dtype: fp32}
      - {tile: 192x64}
  ragged_k:
    ragged: [k, k+gather]
    configs:
      - {layout: mnn, out_dtype: fp32, epilogue: add_to_output, tile: 128x256}
      - {layout: mnm, epilogue: c+rowvec_bias+colvec_scale, pingpong: true, cluster: 2x1, scheduler: dynamic}
      - {layout: mnn, dtype: fp16, tile: 256x64, cluster: 1x2, scheduler: grid}

  activations:
    op: gemm_act
    activation: [none, relu, relu_sq, silu, gelu_tanh_approx, gelu_erf, quick_gelu, tanh]
    configs: [{dtype: fp16, out_dtype: fp32}, {dtype: bf16, epilogue: rowvec_bias+preact, pingpong: true}]
  preact:
    op: gemm_act
    activation: silu
    epilogue: c+colvec_scale+preact
    configs:
      - {preact_dtype: [fp32, fp16], preact_major: [n, m], tile: 128x256}
      - {swap_ab: true, tile: 32x128}
      - {ragged: [m, m+gather], scheduler: dynamic}
      - {layout: mnm, out_dtype: e4m3}
  gates:
    op: gemm_gated
    activation: [swiglu, swiglu_oai, reglu, geglu, glu]
    gate_layout: [interleaved, concat]
  gated:
    op: gemm_gated
    gate_layout: [interleaved, concat]
    epilogue: c+rowvec_bias+colvec_bias+rowvec_scale+colvec_scale+preact
    configs:
      - {tile: 128x256, cluster: 2x1}
      - {tile: 128x192, pingpong: true, layout: [knn, mkn], dtype: fp16}
      - {tile: 256x96, c_major: m, c_dtype: fp32, preact_dtype: fp32}
      - {ragged: [m, m+gather], pingpong: true}
      - {dtype: e4m3}
  square_sums:
    op: gemm_sq_reduce
    configs:
      - {epilogue: [none, c, rowvec_scale], tile: 128x256}
      - {epilogue: c+rowvec_scale, tile: 256x128, cluster: 1x2, layout: [mnm, knn], out_dtype: fp32}
      - {epilogue: c+rowvec_scale, ragged: [m, m+gather], pingpong: true, scheduler: dynamic}
      - {epilogue: c+rowvec_scale, dtype: e4m3, out_dtype: [bf16, e4m3]}

  fp8_pairs: {dtype: [e4m3, e5m2], b_dtype: [e4m3, e5m2], accumulate: [exact, fast], out_dtype: fp32}
  fp8:
    dtype: e4m3
    epilogue: rowvec_scale+colvec_scale
    configs:
      - {out_dtype: [fp16, e4m3, e5m2], layout: [kkn, kkm]}
      - {tile: [128x256, 128x192, 128x128x256, 128x128x64, 192x128]}
      - {tile: 64x192, pingpong: true, accumulate: [exact, fast]}
      - {ragged: [m, m+gather], accumulate: [exact, fast]}
      - {op: gemm_act, activation: gelu_tanh_approx, ragged: [none, m], out_dtype: e4m3}
      - {op: [gemm_gated, gemm_sq_reduce], ragged: m, epilogue: rowvec_scale}

  scaled_fp8:
    op: gemm_amax
    tile: [128x128, 32x64]
    configs:
      - {dtype: e4m3, layout: [kkm, knn, mkn, mnm]}
      - {dtype: e5m2, out_dtype: [fp32, fp16, bf16]}
      - {dtype: e4m3, b_dtype: e5m2, cluster: 2x2, scheduler: dynamic}
  scaled_fp4:
    op: gemm_amax
    dtype: e2m1
    tile: [128x128, 32x128]
    out_dtype: [fp32, fp16, bf16, e4m3, e5m2, e2m1]
    configs:
      - {sf_dtype: e8m0, sf_vec_size: [16, 32]}
      - {sf_dtype: e4m3, sf_vec_size: 16}
  scaled_fp4_tilings:
    op: gemm_amax
    dtype: e2m1
    sf_dtype: e4m3
    layout: kkm
    configs: [{tile: 128x128, pingpong: true}, {tile: 16x64x128, pingpong: true}]
  packed:
    op: gemm
    configs:
      - {dtype: bf16, b_dtype: [int4, mxfp4], tile: 16x64x256}
      - {dtype: fp16, b_dtype: nvfp4, tile: 128x128, ragged: m+gather}
  fp8_blocks:
    op: gemm
    dtype: e4m3
    b_scale: [128x128, 1x128]
    configs:
      - {tile: [128x128, 64x112x256, 16x64x256], epilogue: c+rowvec_bias}
      - {tile: 64x64x256, split_k: 3, b_dtype: e5m2}
      - {tile: 128x128, ragged: [masked, m+indices, m+gather]}
      - {op: gemm_gated, tile: 64x256, gate_layout: [interleaved, concat], epilogue: out_scale}
  masked:
    op: [gemm_act, gemm_sq_reduce]
    dtype: bf16
    ragged: masked
    tile: 128x128
  derivatives:
    dtype: bf16
    layout: knn
    tile: 128x128
    configs: [{op: gemm_dact}, {op: gemm_dgated, epilogue: colvec_scale+postact+colvec_reduce+limit}]
