project_name: "Shop"
statuses: ["To Do", "Waiting", "Shipped"]
task_prefix: "shop"
