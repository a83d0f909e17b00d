"""Send the digest, even when it is empty: a missing digest would be indistinguishable from an outage."""

from crewboard.models.reports import digest
from crewboard.scheduler.passes.context import PassContext, PassResult


async def run_digest_pass(context: PassContext) -> PassResult:
    # Serialized with the writes: a read snapshot could miss a completing slice, and so would the next digest.
    daily_digest = await context.store.write(digest.build_digest)
    counts = {
        "escalations": daily_digest.escalations.total,
        "reviews": daily_digest.review.total,
        "completed": daily_digest.finished.total,
        "open": sum(daily_digest.counts.values()),
    }
    return PassResult(counts, lambda tx: digest.send_digest(tx, daily_digest))
