# Step 2 of 4: every weight learns Chinese, and replayed English keeps what the model knew.
out: runs/taiwan-language
model:
  path: runs/taiwan-embeddings
  rope_scaling: {type: yarn, factor: 2}  # already here, so that the model has long to adapt to it
data:
  train:
    - {path: data/zh-tw/train.txt, name: chinese}
    - {path: data/english/train.txt, name: english, max_records: 100}
  seq_len: 512
train: {tokens: 320k, batch_size: 1}
# The new tokens are learnt first, from many short sequences. The end has more English, to win back
# what was forgotten.
stages:
  - {until: 0.35, weights: [82, 18], seq_len: 128, batch_size: 4}
  - {until: 0.75, weights: [78, 22], seq_len: 256, batch_size: 2}
  - {weights: [55, 45], batch_size: 2}
# With the usual eps, AdamW would push down the rows of all the English words that no batch holds.
optim: {lr: 1.8e-4, warmup: 0.03, betas: [0.9, 0.99], eps: 3.0e-6, weight_decay: 0}
validation: {every: 100, tokens: 4096}
