from .calibration import calibrate as calibrate
from .evaluation import evaluate as evaluate
from .files import load as load
from .laya import Head as Head
from .laya import predict_file as predict_file
from .training import train as train
