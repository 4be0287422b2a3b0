"""`scipy.stats`. The formulas are SciPy's own, which are followed; this package has what they need around them."""

from scipy import stats

from jitgrad.libraries.following import follow_names
from jitgrad.libraries.stats import descriptive, multivariate, numerical, selections, special_cases, ufuncs, univariate  # noqa: F401

follow_names(
    stats, "circmean circstd circvar describe gstd hmean iqr median_abs_deviation moment sem trim_mean variation"
)
follow_names(
    stats, "chisquare energy_distance linregress pearsonr ttest_1samp ttest_ind ttest_rel wasserstein_distance"
)
follow_names(stats, "boxcox yeojohnson zmap")
