# quack's kernels, as it is installed. Build and deploy with requirements.txt.
# cubinery build kernels.yaml && cubinery verify artifacts --checks quack_workload.py
package: {name: example-quack, version: 0.1.0}
kernels:
  quack: {capture: "quack_workload:run", params: {op: [softmax, cross_entropy, rmsnorm, topk, rotary, linear]}}
