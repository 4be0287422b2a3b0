"""`scipy.signal`."""

from scipy import signal

from jitgrad.libraries.following import follow_names
from jitgrad.libraries.signal import convolutions, filters, systems  # noqa: F401

follow_names(signal, "butter cheby1 firwin freqs freqs_zpk freqz freqz_sos freqz_zpk lfiltic sosfreqz zpk2tf")
follow_names(signal, "coherence csd istft lombscargle periodogram spectrogram stft welch")
follow_names(signal, "decimate deconvolve medfilt resample resample_poly wiener")
