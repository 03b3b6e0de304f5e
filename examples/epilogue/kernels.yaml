package: {name: example-epilogues, version: 0.1.0}
kernels:
  soft_cap: {op: gemm, dtype: bf16, function: "fusions:soft_cap"}
