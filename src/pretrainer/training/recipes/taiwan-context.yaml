# Step 3 of 4: YaRN doubles the context to 16,384. A CPU can afford only to settle the model into
# the new angles on shorter examples; taiwan-13b-context trains at the whole length.
out: runs/taiwan-context
model:
  path: runs/taiwan-language
  rope_scaling: {type: yarn, factor: 2}
data:
  train:
    - {path: data/zh-tw/train.txt, weight: 0.75}
    - {path: data/english/train.txt, weight: 0.25, max_records: 60}
  seq_len: 2048
optim: {lr: 3.0e-5}
train: {tokens: 8k, batch_size: 1}
validation: {every: null}
