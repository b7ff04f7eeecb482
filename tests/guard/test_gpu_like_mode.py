"""The test mode itself does what a GPU does, so that the tests which run in it can fail."""


def test_the_mode_behaves_as_a_gpu(guarded_like_gpu):
    outcome = guarded_like_gpu("""
    import pytest
    depths = []
    class Deep(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        @staticmethod
        def backward(ctx, gradient):
            import traceback
            depths.append([each.name for each in traceback.extract_stack()])
            return gradient
    Deep.apply(torch.ones(1, requires_grad=True)).sum().backward()
    assert "<module>" not in depths[0] and len(depths[0]) == 2

    value = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        value * torch.ones(2)

    dist.barrier()
    if rank == 1:
        while not os.path.exists("issued"):
            time.sleep(0.01)
    dist.all_reduce(value)
    event = torch.cuda.current_stream().record_event()
    assert rank or not event.query()
    open("issued", "w").close()
    assert value.tolist() == [2, 2]

    batch = [dist.P2POp(each, value.clone(), 1 - rank) for each in (dist.isend, dist.irecv)]
    assert len(dist.batch_isend_irecv(batch)) == 1

    for forbidden in event.query, value[0].item, value.cpu:
        with pytest.raises(RuntimeError, match="previous error in capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            with pytest.raises(RuntimeError, match="not permitted"):
                forbidden()
    """)
    outcome.assert_clean()
