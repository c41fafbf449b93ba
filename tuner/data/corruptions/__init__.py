"""The common corruptions of Hendrycks and Dietterich (ICLR 2019), with their CIFAR constants."""
