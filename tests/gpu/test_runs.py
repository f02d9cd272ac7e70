"""`Checkpoints` with GPU tensors."""

import pytest
import torch

import fastmove

from ..support import python


@pytest.mark.processes
def test_a_fork_during_a_distributed_save_gets_no_pinned_memory(tmp_path):
    code = """
        import pathlib, re, torch.distributed as dist
        from fastmove.runs.dcp_files import Files
        warnings.simplefilter("ignore")

        def kept_from_children():
            maps = pathlib.Path("/proc/self/smaps").read_text()
            mappings = re.findall(r"^Rss: +(\\d+).*?^VmFlags:(.*?)$", maps, re.M | re.S)
            return sum(int(size) << 10 for size, flags in mappings if " dc" in flags)

        seen, create = [], Files.create_stream
        Files.create_stream = lambda *args: (seen.append(kept_from_children()), create(*args))[1]
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        values = torch.arange(4 << 20)
        state, before = {"t": values.cuda()}, kept_from_children()
        with fastmove.Checkpoints(sys.argv[1]) as checkpoints:
            checkpoints.save(state, 1)
            assert checkpoints.restore(fresh := {"t": torch.zeros_like(values)}) == 1
        assert torch.equal(fresh["t"], values)
        assert max(seen) - before >= values.nbytes, seen
        dist.destroy_process_group()
    """
    python(code, tmp_path, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.two_devices
@pytest.mark.parametrize("devices", [(0, 1), (1, 0)])
def test_the_random_state_follows_the_tensors(tmp_path, devices):
    old, new = ({"w": torch.zeros(2).to(f"cuda:{index}")} for index in devices)
    for index in devices:
        torch.cuda.default_generators[index].manual_seed(100 + index)
    with fastmove.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(old, 1)
        torch.cuda.manual_seed_all(0)
        checkpoints.restore(new)
    assert torch.cuda.default_generators[devices[1]].initial_seed() == 100 + devices[0]
