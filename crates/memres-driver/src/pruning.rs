/// Adds `item` to a list whose items expire. Those that are not `is_needed` go only when the list is full, so it stays in
/// proportion to the needed ones at a constant cost for each push.
#[doc(hidden)]
pub fn push_pruning<T>(list: &mut Vec<T>, item: T, is_needed: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_needed);
        list.reserve(list.len());
    }
    list.push(item);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_and_the_questions_stay_in_proportion() {
        for needed in [1, 63, 64, 1000] {
            let (mut list, mut questions) = (Vec::new(), 0);
            for item in 0..10_000_usize {
                push_pruning(&mut list, item, |earlier| (questions += 1, earlier + needed > item).1);
                assert!(list.len() <= 4 * needed);
            }
            assert!(list.ends_with(&Vec::from_iter(10_000 - needed..10_000)) && questions <= 20_000);
        }
    }
}
