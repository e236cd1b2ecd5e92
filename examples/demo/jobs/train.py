"""Trains a small network to tell two spirals apart. It needs nothing but Python."""

from __future__ import annotations

import argparse
import json
import math
import os
import random

HIDDEN = 24
Point = tuple[float, float, int]


def spirals(count: int) -> list[Point]:
    points = []
    for index in range(count):
        label, radius = index % 2, random.uniform(0.15, 1.0)
        angle = 4.0 * radius + math.pi * label + random.gauss(0, 0.15)
        points.append((radius * math.cos(angle), radius * math.sin(angle), label))
    return points


class Network:
    def __init__(self) -> None:
        self.hidden = [[random.gauss(0, 3), random.gauss(0, 3), random.gauss(0, 1.5)] for _ in range(HIDDEN)]
        self.output = [0.0] * HIDDEN

    def forward(self, x: float, y: float) -> tuple[list[float], float]:
        activations = [math.tanh(a * x + b * y + bias) for a, b, bias in self.hidden]
        logit = sum(weight * value for weight, value in zip(self.output, activations))
        return activations, 1 / (1 + math.exp(-max(-30.0, min(30.0, logit))))

    def step(self, point: Point, rate: float) -> float:
        x, y, label = point
        activations, guess = self.forward(x, y)
        for unit, value in enumerate(activations):
            inner = rate * (guess - label) * self.output[unit] * (1 - value * value)
            self.output[unit] -= rate * (guess - label) * value
            self.hidden[unit] = [weight - inner * feature for weight, feature in zip(self.hidden[unit], (x, y, 1))]
        return -math.log(guess if label else 1 - guess)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.05)
    options = parser.parse_args()
    random.seed(0)
    train, test, network = spirals(400), spirals(200), Network()
    print(f"training with CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}")
    for epoch in range(1, options.epochs + 1):
        random.shuffle(train)
        loss = sum(network.step(point, options.lr) for point in train) / len(train)
        accuracy = sum((network.forward(x, y)[1] > 0.5) == label for x, y, label in test) / len(test)
        print(f"epoch {epoch:2}  loss {loss:.4f}  accuracy {accuracy:.3f}")
        with open(os.environ["GPU_BROKER_METRICS"], "a") as metrics:
            print(json.dumps({"epoch": epoch, "loss": loss, "accuracy": accuracy}), file=metrics)
    with open(os.path.join(os.environ["GPU_BROKER_OUTPUT_DIR"], "model.json"), "w") as file:
        json.dump(vars(network), file)


if __name__ == "__main__":
    main()
