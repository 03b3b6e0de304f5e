# The features of the quack provider, on the one architecture that can show them working: `cubinery verify` runs it.
package: {name: cubinery-quack-tests, version: 0.1.0}
arch: [sm_90a]
defaults: {provider: quack, op: gemm, dtype: bf16, tile: 128x128}

kernels:
  layouts:
    configs:
      - {layout: [kkn, knn, mnn], tile: 128x256}
      - {layout: [kkm, mkn], dtype: fp16, out_dtype: fp32, tile: 128x192, pingpong: true}
      - {tile: 16x128, layout: [kkn, kkm]}
      - {tile: 64x64, split_k: 3, epilogue: c}
      - {tile: 16x64, split_k: 2}
      - {scheduler: [dynamic, grid], cluster: 1x2}
  terms:
    configs:
      - {epilogue: c+rowvec_bias+colvec_bias+rowvec_scale+colvec_scale, swap_ab: [false, true]}
      - {epilogue: c, c_dtype: fp32, c_major: m}
      - {epilogue: add_to_output, out_dtype: [fp32, bf16]}
      - {epilogue: stochastic, ragged: [none, m]}
  ragged:
    configs:
      - {ragged: [m, m+gather], epilogue: c+rowvec_bias+colvec_scale, pingpong: [false, true]}
      - {ragged: m, scheduler: dynamic, cluster: 2x1}
      - {ragged: [k, k+gather], layout: mnn, out_dtype: fp32, epilogue: [none, add_to_output]}
  activations:
    op: gemm_act
    configs:
      - {activation: [gelu_erf, relu_sq], epilogue: rowvec_bias}
      - {activation: silu, epilogue: c+preact, ragged: [none, m+gather]}
  gates:
    op: gemm_gated
    configs:
      - {activation: [swiglu, geglu], gate_layout: [interleaved, concat]}
      - {gate_layout: [interleaved, concat], epilogue: rowvec_bias+preact, ragged: [none, m+gather]}
  square_sums: {op: gemm_sq_reduce, epilogue: c+rowvec_scale, ragged: [none, m], pingpong: [false, true]}
  fp8:
    dtype: e4m3
    configs:
      - {accumulate: [exact, fast], epilogue: rowvec_scale+colvec_scale}
      - {b_dtype: e5m2, out_dtype: e4m3}
      - {op: [gemm_act, gemm_gated, gemm_sq_reduce], ragged: m}
      - {ragged: m+gather}
