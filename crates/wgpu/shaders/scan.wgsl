// Prefix sums over a workgroup of 256 threads.

var<workgroup> terms: array<vec2<u32>, 256>;
var<workgroup> subtotals: array<vec2<u32>, 16>;

// The sum of `value` over the threads before this one. A barrier must come between two calls.
fn sum_before(thread: u32, value: vec2<u32>) -> vec2<u32> {
    terms[thread] = value;
    workgroupBarrier();
    var sum = vec2(0u);
    @each 15 sum += terms[thread / 16u * 16u + $] * u32($ < thread % 16u);
    if thread % 16u == 15u {
        subtotals[thread / 16u] = sum + value;
    }
    workgroupBarrier();
    @each 15 sum += subtotals[$] * u32($ < thread / 16u);
    return sum;
}
