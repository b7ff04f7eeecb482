import torch
import torch.distributed as dist


def rotate(block):
    me, size = dist.get_rank(), dist.get_world_size()
    incoming = torch.empty_like(block)
    sending = dist.isend(block, (me + 1) % size)
    dist.recv(incoming, (me - 1) % size)
    sending.wait()
    return incoming


def ring_attention(query, keys):
    scores = []
    for _ in range(dist.get_world_size()):
        scores.append(query @ keys.T)
        keys = rotate(keys)
    return torch.cat(scores, 1).softmax(1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    print(ring_attention(torch.randn(4, 8), torch.randn(4, 8)).shape)
    dist.destroy_process_group()
