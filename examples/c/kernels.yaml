# cubinery build && cubinery export-c --name gemms
# cc main.c gemms.c -l:libcuda.so.1 -o main && ./main
package: {name: example-c, version: 0.1.0}
defaults: {dtype: bf16, out_dtype: fp32}
kernels:
  linear: {op: gemm, epilogue: rowvec_bias, rowvec_bias_dtype: fp32, tile: 128x256}
  squares: {op: gemm_sq_reduce, tile: 128x128, scheduler: dynamic}
