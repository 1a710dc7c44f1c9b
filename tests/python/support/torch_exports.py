"""Takes a plain function through torch.export, saving and loading."""

import io

import torch


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function):
    def run(*inputs):
        file = io.BytesIO()
        torch.export.save(torch.export.export(Model(function), inputs), file)
        return torch.export.load(file).module()(*inputs)

    return run
