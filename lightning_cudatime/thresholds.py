"""Every threshold of the diagnosis, with its reason. Times are in seconds."""

from typing import Final

# What is worth a finding

# Fewer steady iterations cannot tell a habit from an accident.
LEAST_ITERATIONS: Final = 8
# Of an iteration. Fetching from memory and Lightning's own loop take up to about this much of a
# short healthy one, and a smaller gain is lost in the difference between two runs.
LEAST_SHARE: Final = 0.07
# For what every run has some of: start-up, validation, and time that no name can be put to.
LARGE_SHARE: Final = 0.15
# An iteration. Even a fetch from memory can cost nearly as much, so less cannot be won.
LEAST_GAIN: Final = 1e-3
# An iteration. Lightning's loop with a progress bar and a logger needs up to this much.
LEAST_UNNAMED_GAIN: Final = 2e-3
# An iteration, if the workers keep up. Taking a batch over costs this much on a busy machine.
LEAST_HANDOVER_GAIN: Final = 6e-3
# A fetch that is quicker than this had its batch ready.
MOST_HANDOVER: Final = 2e-3
# Workers keep up if they are ahead after this share of the fetches, which allows for hiccups.
STOCKED_SHARE: Final = 0.85
# So many more workers are advised than would just do, or each slow sample would be waited for.
WORKER_MARGIN: Final = 1.2
# In all, for what is not paid in each iteration. One full garbage collection, or a first step's
# allocations, would otherwise be a large share of any trial run.
LEAST_TOTAL: Final = 0.5
# One thing accounts for another, as a hook does for a phase, if it is this part of it.
MAJORITY: Final = 0.5

# Stalls

# Times its neighbours' length, which csrc/statistics/history.cpp defines.
# Batches of different sizes seldom differ by as much.
STALL_FACTOR: Final = 2.0
# A busy machine's scheduler holds a process back for less.
LEAST_STALL: Final = 0.05
# Slow fetches that come once in so many iterations are the loader's pace. N workers that cannot
# keep up are waited for once in N; twice that allows for the batches that they prefetch.
BURST_PERIOD: Final = 16
BURST_PERIOD_PER_WORKER: Final = 2
# Stalls are put down to one rank if it has this part of them, at least so many times.
ONE_RANKS_PART: Final = 2 / 3
LEAST_STALLS_OF_ONE_RANK: Final = 2

# The lead

# Below this there is no lead to lose.
LEAST_LEAD: Final = 1e-3
# A synchronisation lasts as long as the lead was, give or take this part and LEAST_LEAD.
SYNC_TOLERANCE: Final = 0.05
# Its phase cannot end before the lead has run out, to the precision of the lead.
OUTLASTED_PART: Final = 0.98
# The same, of each iteration's own lead. A per-parameter optimizer on a V100 came to 0.977.
ALWAYS_OUTLASTED_PART: Final = 0.995
# The lead has collapsed if at most this part is left: kernels may be queued after the wait.
COLLAPSED_PART: Final = 0.25
# Backward launches like forward, and hardly ever synchronises. If the host is through it in this
# part of the GPU's time, forward should have built a lead as well.
QUICK_LAUNCH_PART: Final = 0.5
# The GPU has caught up with the host if the lead is under this part of the work, and shorter than
# a full launch queue of the smallest kernels: about 1,000 at 2 us.
CAUGHT_UP_PART: Final = 0.1
FULL_QUEUE: Final = 2e-3
# Of kernels that each update one parameter, and so take up to 5 us.
LONGEST_FULL_QUEUE: Final = 5e-3
# A hook that launches any kernels takes the host this long.
LEAST_LAUNCHING: Final = 1e-4
# Forward has no more kernels than backward. Time beyond this multiple of it is not launches.
MOST_FORWARD_PER_BACKWARD: Final = 2.0
# DDP copies each gradient or buffer back in one launch, where its pass had three or more for it.
MOST_COPYING_PER_PASS: Final = 0.35
# A host that is ahead and yet takes this part of the GPU's time is held back by the full queue.
HELD_BACK_PART: Final = 0.95

# The card's own readings

# Fewer of NVML's samples, or samples of fewer iterations, may all be of one phase.
LEAST_SAMPLES: Final = 5
LEAST_SAMPLED_ITERATIONS: Final = 3
# Another process spoils the readings if it is on the card for this part of them.
SHARED_PART: Final = 0.05
# Samples follow one another without a gap, so their errors partly cancel.
SAMPLE_STANDARD_ERRORS: Final = 2.5
# Even a saturated card idles between its kernels, for up to this share of an iteration.
USUAL_GAPS: Final = 0.03
# A phase is known to be all work only if the readings' noise is under this part of it.
MOST_NOISE_PART: Final = 0.2
# The smallest kernels take about a quarter of their launch. A hook that keeps the GPU busy for more
# of its time than this has larger ones, and waits for them.
MOST_BUSY_IN_LAUNCHES: Final = 0.6
# A card is throttled if it says so in this part of the readings, or loses this part of its speed.
THROTTLED_PART: Final = 0.25
LEAST_THROTTLED_LOSS: Final = 0.03
# Cards of one model differ by a tenth at most. One that works at its power cap can be a third
# slower than peers that only wait for it.
FAR_BELOW_PEERS: Final = 0.8
FAR_BELOW_UNCAPPED_PEERS: Final = 0.65

# Copies

# Bytes. A smaller copy from pageable memory does not make the host wait.
LEAST_BLOCKING_COPY: Final = 64 * 1024
# Bytes a second from pinned memory where NVML does not tell the link: that of PCIe 4.0 x16.
USUAL_LINK_RATE: Final = 25e9
# No copy is faster than its link by this factor.
MOST_PER_LINK_RATE: Final = 1.5

# Ranks

# The usual rank is at this quantile. Most may be slow, and among many the fastest is only lucky.
USUAL_QUANTILE: Final = 0.25
# Of an iteration, and in all, for any wait for other ranks. Cards of one model differ by a few
# percent, rank 0 alone draws the progress bar, and the last gradients are never hidden.
WAIT_SHARE: Final = 0.1
LEAST_WAIT: Final = 2e-3
# A rank's excess, like a run's slowing, must also be this many standard errors. So many iterations
# in a row count as one sample, since a scheduler's favour and a run of long batches last a while.
STANDARD_ERRORS: Final = 4.0
ITERATIONS_PER_SAMPLE: Final = 10
# The others must have waited for this part of it, or their rows are of another time.
WAITED_PART: Final = 0.5
# Ranks train in step. Rows whose iterations differ by more than this factor are of different times.
IN_STEP_FACTOR: Final = 1.1
# A phase's cost is called imbalance if this part of it is waiting. With two ranks that strictly
# take turns it is a half, and with more ranks more.
TURNS_PART: Final = 0.4

# Long runs

# A loader's start recurs if those but the longest have this part of the time.
RECURRING_PART: Final = 0.3
# The recent window is at least this long, and twice that at most.
RECENT_SECONDS: Final = 8.0
RECENT_ITERATIONS: Final = 10
# Above this share a finding is printed during the run, once it has been seen so many times. What
# has happened once, such as a warm-up, may yet dwindle to nothing.
SHARE_TO_ANNOUNCE: Final = 0.2
LEAST_TIMES_TO_ANNOUNCE: Final = 2
