seed: 3
data: {batch_size: 32, val_size: 200}
trainer: {max_epochs: 50, accelerator: gpu, devices: 2, strategy: ddp}
