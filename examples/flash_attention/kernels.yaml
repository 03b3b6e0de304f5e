# FlashAttention-4 on Hopper, as it is installed. Build and deploy with requirements.txt.
# cubinery build kernels.yaml && cubinery verify artifacts --checks flash_workload.py
package: {name: example-flash-attention, version: 0.1.0}
kernels:
  attention: {capture: "flash_workload:run", params: {group: [1, 4], causal: [false, true]}}
