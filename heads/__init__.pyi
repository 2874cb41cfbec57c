from .calibration import calibrate as calibrate
from .evaluation import evaluate as evaluate
from .head import Head as Head
from .loading import load as load
from .prediction import predict_file as predict_file
from .training import train as train
