# Stage 4: Vicuna's template with LongChat's optimizer, on packed conversations.
out: runs/taiwan-13b-chat
objective: {name: sft, template: vicuna, packing: true}
model: {path: runs/taiwan-13b-context}
data: {train: data/chat/, seq_len: 16384}
optim: {lr: 2.0e-5, schedule: cosine, warmup: 0.03, weight_decay: 0, betas: [0.9, 0.999]}
train: {epochs: 3, batch_size: 16, device: cuda}
# On a multiple of 4 GPUs, add `context: 4`: a quarter of a sequence needs no recomputation.
parallel: {processes: 8, shard: true}
