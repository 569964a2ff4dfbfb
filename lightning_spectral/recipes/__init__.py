"""Data modules, networks and LightningModules to try the callbacks on. The command line's configs use them."""

from lightning_spectral.recipes.certified import CertifiedClassifier, MarginLoss, PatchConvNet, RadiusLoss
from lightning_spectral.recipes.classifier import Classifier
from lightning_spectral.recipes.data import CIFAR10Data, DigitsData
from lightning_spectral.recipes.language_model import CharTransformer, LanguageModel
from lightning_spectral.recipes.networks import CifarResNet, ConvNet, ImageMLP, KroneckerMLP, NormalizePixels
from lightning_spectral.recipes.text import TextData

__all__ = [
    "CIFAR10Data",
    "CertifiedClassifier",
    "CharTransformer",
    "CifarResNet",
    "Classifier",
    "ConvNet",
    "DigitsData",
    "ImageMLP",
    "KroneckerMLP",
    "LanguageModel",
    "MarginLoss",
    "NormalizePixels",
    "PatchConvNet",
    "RadiusLoss",
    "TextData",
]
