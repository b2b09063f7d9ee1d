# Stage 3: from 4,096 to 16,384 positions, trained at that length.
out: runs/taiwan-13b-context
model:
  path: runs/taiwan-13b-language
  rope_scaling: {type: yarn, factor: 4}
data:
  train:
    - {path: data/zh-tw/, weight: 0.75}
    - {path: data/english/, weight: 0.25}
  seq_len: 16384
optim: {lr: 2.0e-5, schedule: constant_with_warmup, warmup: 0.05, weight_decay: 0}
train: {steps: 400, batch_size: 64, device: cuda}
# On a multiple of 4 GPUs, add `context: 4`: a quarter of a sequence needs no recomputation.
parallel: {processes: 8, shard: true}
