"""Train a PyTorch model on random crops, which are cut, transposed and converted on their way to the GPU.

    python examples/random_crops.py

The images are uint8 in ordinary memory, with their channels last. The model wants float32 with the channels
first. One `copy_rects` does it all, and only the crops' own bytes cross the bus. A queue prepares each batch
while the model works on the one before.
"""

import argparse
import time

import numpy as np
import torch

import offload

IMAGE_SIDE, SIDE = 256, 224


def make_images(count, rng):
    """Noise, in which the label says which colour is the brightest."""
    images, labels = (
        rng.integers(0, 200, (count, IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8),
        rng.integers(0, 3, count),
    )
    images[np.arange(count), :, :, labels] += 50
    return images, labels


def pick_corners(images, steps, count, rng):
    """For each step and crop: the image, the row, the column, and channel 0."""
    return rng.integers(0, np.subtract(images.shape, (1, SIDE, SIDE, 3)) + 1, (steps, count, 4))


def batches_of_crops(images, all_corners, device):
    """Each batch is good until the next is asked for."""
    count = all_corners.shape[1]
    batches = [
        offload.empty((count, 3, SIDE, SIDE), torch.float32, device=device, xp=torch) for _ in range(2)
    ]
    slots = np.arange(count)[:, None] * [1, 0, 0, 0]
    with offload.Queue(device) as queue:

        def start(step):
            # It follows PyTorch's stream, and so the step before last, which read this batch.
            dst = batches[step % 2].permute(0, 2, 3, 1)
            return queue.copy_rects(
                dst, images, volume=(1, SIDE, SIDE, 3), dst_offsets=slots, src_offsets=all_corners[step]
            )

        coming = start(0)
        for step in range(len(all_corners)):
            current, coming = coming, start(step + 1) if step + 1 < len(all_corners) else None
            current.wait()
            yield batches[step % 2]


class Trainer:
    def __init__(self, device):
        layers = torch.nn
        self._model = layers.Sequential(
            layers.AvgPool2d(4),
            layers.Conv2d(3, 32, 4, stride=4),
            layers.BatchNorm2d(32),
            layers.ReLU(),
            layers.AdaptiveAvgPool2d(1),
            layers.Flatten(),
            layers.Linear(32, 3),
        ).to(device)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.1)

    def step(self, batch, labels):
        loss = torch.nn.functional.cross_entropy(self._model(batch), labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, default=512)
    parser.add_argument("--batch", type=int, default=128, help="crops in each step")
    parser.add_argument("--steps", type=int, default=50)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if min(options.images, options.batch, options.steps) < 1:
        parser.error("the counts must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    (images, labels), trainer = make_images(options.images, rng), Trainer(device)
    corners = pick_corners(images, options.steps, options.batch, rng)
    all_labels = offload.to_device(labels[corners[..., 0]], device=device, xp=torch)

    began, losses = time.perf_counter(), []
    for batch, batch_labels in zip(batches_of_crops(images, corners, device), all_labels, strict=True):
        losses.append(trainer.step(batch, batch_labels))
    print(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {time.perf_counter() - began:.2f} s")

    crops = np.stack([images[n, y : y + SIDE, x : x + SIDE] for n, y, x, _ in corners[-1]])
    assert batch.cpu().equal(torch.from_numpy(crops).permute(0, 3, 1, 2).float())
    print("Checked: the last batch is what slicing and `float` give")


if __name__ == "__main__":
    main()
