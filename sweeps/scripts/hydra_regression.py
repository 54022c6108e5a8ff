"""Fit a line on every rank, configured by Hydra."""

import json
import os

import hydra
import torch
import torch.distributed as dist


@hydra.main(version_base=None, config_path=".", config_name="hydra_regression")
def main(config):
    gpu = torch.cuda.is_available()
    device = f"cuda:{os.environ['LOCAL_RANK']}" if gpu else "cpu"
    dist.init_process_group("nccl" if gpu else "gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=config.optimizer.lr)
    for step in range(1, config.steps + 1):
        inputs = torch.randn(16, 8, device=device)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            report = {"step": step, "total_steps": config.steps, "train_loss": loss.item()}
            print(json.dumps(report | {"world_size": dist.get_world_size()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
