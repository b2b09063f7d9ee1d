# Stage 2 of 4: every weight learns Chinese, and replayed English keeps what the model knew.
out: runs/taiwan-language
model: {path: runs/taiwan-embeddings}
data:
  train:
    - {path: data/zh-tw/train.txt, weight: 0.8}
    - {path: data/english/train.txt, weight: 0.2, max_records: 60}
  seq_len: 512
optim: {lr: 2.0e-4, warmup: 0.03}
train: {tokens: 300k, batch_size: 2}
validation: {every: null}
