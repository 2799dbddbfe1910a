"""Long outputs from `galley serve --anchored-window`, beside `vllm serve`, on one GPU."""
