# What only a GPU can tell of users' kernels.
# cubinery build kernels.yaml && cubinery verify artifacts --checks checks.py
package: {name: own-kernel-tests, version: 1}
kernels:
  tiles: {entry: "kernels:tiles", writes: [out], params: {dtype: [Float16, Float32]}}
  coordinates: {entry: "kernels:coordinates", writes: [out]}
