// What the kernels with cooperative matrices share. The host names their types, `Left`, `Right` and `Sum`, each with
// SIDE rows and columns. A `Cell` of workgroup memory holds CELL F16 numbers, and `@cells NAME` makes a function
// `put_NAME(index of a number, eight of them)`.
//
// A workgroup is sure to have SUBGROUPS subgroups. If they are small it has MORE_SUBGROUPS, which only help to stage.
//
// A matrix must lie at a multiple of 16 bytes, and drivers pack variables tightly, so the size of each is one too.

// Cells in a row of 64 numbers. Eight more keep its neighbours in other banks.
const PITCH = 72u / CELL;
