# Llama 2's 13B shape and optimizer (Touvron et al., 2023) on 8 GPUs of 80 GB. Add data.train.
out: runs/llama-13b
data: {seq_len: 4096}
tokenizer: {vocab_size: 32000}
model: {family: llama, layers: 40, width: 5120, heads: 40, ffn_width: 13824, init: scaled}
optim: {name: adamw, lr: 3.0e-4, schedule: cosine, warmup: 0.03, lr_floor: 0.1}
train: {tokens: 260B, batch_size: 1024, device: cuda}
parallel: {processes: 8, shard: true}
