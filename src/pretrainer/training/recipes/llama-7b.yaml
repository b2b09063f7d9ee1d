# Llama 2's 7B shape and optimizer (Touvron et al., 2023) on 8 GPUs of 80 GB. Add data.train.
out: runs/llama-7b
data: {seq_len: 4096}
tokenizer: {vocab_size: 32000}
model: {family: llama, layers: 32, width: 4096, heads: 32, ffn_width: 11008, init: scaled}
optim: {name: adamw, lr: 3.0e-4, schedule: cosine, warmup: 0.06, lr_floor: 0.1}
train: {tokens: 140B, batch_size: 1024, device: cuda}
parallel: {processes: 8, shard: true}
