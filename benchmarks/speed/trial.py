"""One trial as a plain PyTorch script writes it. Only the network and the loss are tuner's."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.augmix import pillow_augmix
from tuner.losses.criterion import convert_to_tensors, get_loss_function
from tuner.losses.functions import compute_jensen_shannon
from tuner.models.factory import build_model
from tuner.training.optimizer import compute_learning_rate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Setup:
    loader_workers: int = 4
    expert: bool = False
    """Reused actors, persistent workers, channels-last, a fused optimizer and cuDNN's autotuner."""
    bf16: bool = False
    trials_per_gpu: int = 1
    compiled: bool = False
    """Whether to use the `compiled` script, which has no data loader, instead of Ray Tune."""

    def __str__(self):
        if self.compiled:
            return "data on the device, 1 at a time"
        precision = "bf16" if self.bf16 else "float32"
        return f"{precision}, {self.loader_workers} loader workers, {self.trials_per_gpu} a device"


def lean_augmix(image):
    """The authors' recipe on Pillow, which is several times faster than torchvision's."""
    rng = np.random.default_rng(int(torch.randint(2**31, ())))
    return pillow_augmix(np.asarray(image)[None], rng)[0] / 255


class Images(torch.utils.data.Dataset):
    def __init__(self, pipeline, split, expert):
        self.split, self.pixels = pipeline.dataset.get_split(split), pipeline.images
        self.mode = "L" if pipeline.input_shape[0] == 1 else "RGB"
        training, size, steps = pipeline.study.training, pipeline.input_shape[1:], []
        if split == "train" and training.augment == "flip_crop":
            steps = [transforms.RandomHorizontalFlip(), transforms.RandomCrop(size, padding=4)]
        elif split == "train" and training.augment == "resized_crop":
            steps = [
                transforms.RandomHorizontalFlip(),
                transforms.RandomResizedCrop(size, (0.35, 1)),
            ]
        self.augment = transforms.Compose(steps)
        self.mix = None
        if split == "train" and training.augmix:
            self.mix = (
                lean_augmix if expert and self.mode == "RGB" else transforms.AugMix(all_ops=False)
            )
        normalize = transforms.Normalize(pipeline.normalizer.mean, pipeline.normalizer.std)
        self.finish = transforms.Compose([transforms.ToTensor(), normalize])

    def __len__(self):
        return len(self.split.indices)

    def __getitem__(self, index):
        image = Image.fromarray(self.pixels[self.split.indices[index]].squeeze())
        image = self.augment(image if image.mode == self.mode else image.convert(self.mode))
        views = [image, self.mix(image), self.mix(image)] if self.mix else [image]
        return [self.finish(view) for view in views], int(self.split.labels[index])


def create_network(pipeline, task):
    shape, pretrained = pipeline.input_shape, task.training.pretrained
    return build_model(pipeline.study.model, pipeline.class_count, shape, pretrained, task.seed)


def create_optimizer(network, training, fused):
    options = {"lr": training.lr, "weight_decay": training.weight_decay, "fused": fused}
    if training.optimizer == "sgd":
        return torch.optim.SGD(network.parameters(), momentum=0.9, nesterov=True, **options)
    return torch.optim.AdamW(network.parameters(), **options)


def train(pipeline, task, setup, report):
    """Validates each epoch, and tests the best epoch of a confirm trial, as tuner does."""
    training, device = task.training, DEVICE.type
    torch.backends.cudnn.benchmark = setup.expert
    layout = torch.channels_last if setup.expert else torch.contiguous_format
    network = create_network(pipeline, task).to(device, memory_format=layout)
    torch.manual_seed(task.seed)
    optimizer = create_optimizer(network, training, setup.expert)
    # The bare function, since make_loss validates labels, which synchronizes with the GPU.
    loss = partial(get_loss_function(task.loss), **convert_to_tensors(task.args, DEVICE))

    def create_loader(split):
        return DataLoader(
            Images(pipeline, split, setup.expert),
            training.batch_size,
            shuffle=split == "train",
            drop_last=split == "train",
            num_workers=setup.loader_workers,
            persistent_workers=setup.expert and setup.loader_workers > 0,
            # Python's default, a fork server, would import torch again for every epoch's workers.
            multiprocessing_context="fork" if setup.loader_workers else None,
            pin_memory=device == "cuda",
        )

    def forward(views):
        inputs = torch.cat([view.to(device, non_blocking=True) for view in views])
        with torch.autocast(device, torch.bfloat16, enabled=setup.bf16):
            return network(inputs.contiguous(memory_format=layout)).float()

    @torch.no_grad()
    def compute_accuracy(batches):
        network.eval()
        is_correct = [forward(x).argmax(1) == y.to(device, non_blocking=True) for x, y in batches]
        return 100 * torch.cat(is_correct).float().mean().item()

    batches, validation, best, best_state = (
        create_loader("train"),
        create_loader("validation"),
        -1.0,
        None,
    )
    for epoch in range(training.epochs):
        network.train()
        for step, (views, labels) in enumerate(batches, epoch * len(batches)):
            optimizer.param_groups[0]["lr"] = compute_learning_rate(training, step, len(batches))
            logits = forward(views).unflatten(0, (len(views), -1))
            value = loss(logits[0], labels.to(device, non_blocking=True))
            if len(views) > 1:
                value = value + training.js_weight * compute_jensen_shannon(logits)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
        if (score := compute_accuracy(validation)) >= best:
            best = score
            best_state = task.is_confirmation and {
                name: t.clone() for name, t in network.state_dict().items()
            }
        report({"validation": best})
    if best_state:
        network.load_state_dict(best_state)
        report({"validation": best, "test": compute_accuracy(create_loader("test"))})
