# The same four stages for Llama 2 13B on 8 GPUs of 80 GB; see docs/guides/new-language.md. Stage 1: the new rows.
out: runs/taiwan-13b-embeddings
model: {path: runs/taiwan-13b-extended, trainable: new_embeddings}
data: {train: data/zh-tw/, seq_len: 4096}
optim: {lr: 2.0e-4}
train: {tokens: 200M, batch_size: 128, device: cuda}
parallel: {processes: 8, shard: true}
