import sys

from ..pickling.rules import test_tensors

sys.modules["tests.test_tensors"] = test_tensors  # where the samples have two of their classes
