use crate::{Folder, LOG};

#[test]
fn report_says_what_made_the_peak_and_writes_the_page() {
    let folder = Folder::new();
    let ran = folder.run("report traces/mlp-train.pickle");
    for text in ["90,124,492 bytes", "_init_group", "Leaks: ", "Failed allocations: none", "Churn: "] {
        assert!(ran.out.contains(text), "{text} is not in {}", ran.out);
    }
    assert!(folder.read("report.html").contains("\"peak_live_bytes\":90124492"));
}

#[test]
fn what_a_log_lacks_is_said_and_counted() {
    let folder = Folder::new();
    folder.write("crash.csv", &format!("{LOG}2,10:00:00.000300,free,0x9000,50,0\n2,10:00:00.0004"));
    let ran = folder.run("report crash.csv -o crash.html --json");
    assert!(ran.status == 0 && ran.err.contains("cut off") && ran.err.contains("mid-run"), "{}", ran.err);
    let lacks = &ran.json()["irregularities"];
    assert_eq!([&lacks["cut_off_line"], &lacks["unmatched_frees"]], [6, 1]);
    folder.write("header.csv", &LOG[..=LOG.find('\n').unwrap()]);
    assert!(
        !ran.err.contains("has no allocation") && folder.run("report header.csv").err.contains("has no allocation")
    );
}

#[test]
fn the_page_goes_only_where_it_can_and_may() {
    let folder = Folder::new();
    for page in ["./run.csv", "missing/page.html"] {
        let ran = folder.run(&format!("report run.csv -o {page}"));
        assert!(ran.status == 2 && ran.err.contains(page), "{}", ran.err);
    }
    assert_eq!(folder.read("run.csv"), LOG);
}

#[test]
fn the_advised_stack_finishes_in_the_advised_memory() {
    let folder = Folder::new();
    let advised = &folder.run("advise traces/mlp-train.pickle --json").json()["recommendation"];
    let mut replay =
        folder.command(&format!("replay traces/mlp-train.pickle --simulate --capacity {}", advised["memory_bytes"]));
    assert!(replay.env("MEMRES_STACK", advised["stack"].as_str().unwrap()).output().unwrap().status.success());
}

#[test]
fn advice_names_its_source_quotes_the_path_and_warns_of_failures() {
    let folder = Folder::new();
    folder.write("-a;b.csv", &format!("{LOG}2,10:00:00.000300,allocate failure,(nil),1073741824,0\n"));
    let out = folder.run("advise -- -a;b.csv").out;
    for text in ["simulated device", "MEMRES_STACK='", "memres::stack(", "replay './-a;b.csv'", "more than 1.00 GiB"] {
        assert!(out.contains(text), "{text} is not in {out}");
    }
}
