import torch.distributed as dist

WORLD_SIZE = 2


def serve(rank, store, connection):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=WORLD_SIZE)
    try:
        while task := connection.recv():
            connection.send(task())
    finally:
        dist.destroy_process_group()  # without this, the fixture gets one warning for both ranks
