"""Small scripts for CUDA and NCCL. Each takes a stack and a fault to plant."""
