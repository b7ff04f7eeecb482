"""What `instep run` costs beside torchrun on 2 ranks over NCCL. They share a GPU if there is only one."""

import torch
from guarded import step_time

if __name__ == "__main__":
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    step_time("gpu")
