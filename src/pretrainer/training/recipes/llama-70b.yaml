# Llama 2's 70B shape and optimizer (Touvron et al., 2023) on 8 machines of 8 GPUs of 80 GB. Add
# data.train, and start it with scripts/train.sbatch or torchrun, which give the number of ranks.
out: runs/llama-70b
data: {seq_len: 4096}
tokenizer: {vocab_size: 32000}
model:
  {family: llama, layers: 80, width: 8192, heads: 64, kv_heads: 8, ffn_width: 28672, init: scaled}
optim: {name: adamw, lr: 1.5e-4, schedule: cosine, warmup: 0.006, lr_floor: 0.1}
train: {tokens: 1.4T, batch_size: 1024, device: cuda}
parallel: {processes: 64, shard: true}
