import pytest
import torch
from torch import nn


@pytest.fixture
def module():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(192, 5)
    return nn.Sequential(*layers)
