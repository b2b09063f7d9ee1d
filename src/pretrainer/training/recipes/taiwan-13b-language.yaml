# Stage 2: as many Chinese tokens as Taiwan-LLaMa v1.0 had, and replayed English.
out: runs/taiwan-13b-language
model: {path: runs/taiwan-13b-embeddings}
data:
  train:
    - {path: data/zh-tw/, weight: 0.85}
    - {path: data/english/, weight: 0.15}
  seq_len: 4096
optim: {lr: 5.0e-5, schedule: cosine, warmup: 0.03, lr_floor: 0.1}
train: {tokens: 6B, batch_size: 512, device: cuda}
parallel: {processes: 8, shard: true}
