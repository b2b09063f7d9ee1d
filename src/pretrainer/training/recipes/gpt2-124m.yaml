# GPT-2 small on one GPU, for 10B tokens. Add data.train, such as FineWeb's sample-10BT.
out: runs/gpt2-124m
data: {seq_len: 1024}
tokenizer: {path: openai-community/gpt2}
model: {family: gpt2, size: 124m, vocab_size: 50304}
optim: {name: muon}
train: {tokens: 10B, batch_size: 512, device: cuda}
