"""A plain PyTorch loop on scikit-learn's digits, with 40% wrong labels. Run: tuner run train.yaml

The four lines that mention `trial` are all that tuning adds.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn


def load_data():
    features, labels = map(torch.tensor, load_digits(return_X_y=True))
    generator = torch.Generator().manual_seed(0)
    is_wrong = torch.rand(len(labels), generator=generator) < 0.4
    labels = (labels + is_wrong * torch.randint(1, 10, labels.shape, generator=generator)) % 10
    train, validation = torch.randperm(len(labels), generator=generator).split(1300)
    return features.float() / 16, labels, train, validation


def train(trial):
    features, labels, train_indices, validation_indices = load_data()
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.params["lr"])
    criterion = trial.loss
    for epoch in range(1, 21):
        for batch in train_indices[torch.randperm(len(train_indices))].split(128):
            optimizer.zero_grad()
            criterion(model(features[batch]), labels[batch]).backward()
            optimizer.step()
        predictions = model(features[validation_indices]).argmax(1)
        accuracy = 100 * (predictions == labels[validation_indices]).float().mean().item()
        trial.report_score(epoch, accuracy)
    return accuracy
